"""Random fleets and random events, against the promises in `Audited`."""

import os
import random

import pytest

from nodeagent.model.spec import Shape
from nodeagent.scheduler.placement import fits
from nodeagent.scheduler.request import Demand
from tests.scheduler.audited import Audited
from tests.scheduler.harness import DAY, GIB, host

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("SCHEDULER_EXAMPLES", "450"))
FEATURES = (
    *("limits", "users", "priorities", "preemptible", "quotas", "arrays"),
    *("cpus", "models", "groups", "faults", "absences", "days"),
)


class Story:
    """Each leaves some features out, as a bug mostly needs a few of them, often."""

    def __init__(self, source, features):
        self.random, self.features = source, features
        models = [self.vary("models", "H100", "A100") for _ in range(source.randint(1, 4))]
        hosts = [host(f"n{number}", source.choice([4, 4, 2, 8]), model) for number, model in enumerate(models)]
        self.cluster = Audited(*hosts, gpu_quota=self.vary("quotas", None, 4, 8, 12))

    def vary(self, feature, usual, *others):
        return self.random.choice([usual, *others]) if feature in self.features else usual

    def tell(self, length):
        events = [self.submit] * 6 + [self.end, self.wait] * 2 + [self.cancel]
        events += [self.set_priority] * ("priorities" in self.features) + [self.fault] * ("faults" in self.features)
        for _ in range(length):
            self.random.choice(events)()
        for node in sorted((cluster := self.cluster).floor.away):
            self.random.choice([cluster.connect, cluster.disconnect])(node)
        cluster.drain()
        for request in map(cluster.requests.get, cluster.queued):
            assert not fits(request.demand, cluster.floor.idle), f"{request.id} never started"

    def submit(self):
        cluster, array = self.cluster, self.vary("arrays", None, None, "sweep")
        demand = Demand.of_shapes(*(self.shape() for _ in range(self.vary("groups", 1, 1, 2))))
        quota = cluster.scheduler.policy.everyone.gpu_quota
        if fits(demand, cluster.floor.whole) and (quota is None or cluster.floor.size(demand) <= quota):
            cluster.submit(
                f"job{len(cluster.requests)}",
                demand=demand,
                user=self.vary("users", "ann", "bob", "cy"),
                time_limit=self.vary("limits", None, 10, 50, 50, 200, 1000),
                grace=self.random.choice([0, 5, 30]),
                priority=self.vary("priorities", 0, 0, 1, 2),
                preemptible=self.vary("preemptible", False, True),
                array=array,
                max_running=array and 2,
            )

    def shape(self):
        gpus = self.random.choice([1, 1, 1, 2, 2, 3, 4, None, self.vary("cpus", 1, 0, 0)])
        return Shape(
            bundles=self.random.choice([1, 1, 1, 2, 3]),
            spread=gpus is None or self.random.choice([False, True]),
            gpus=gpus,
            millicpus=self.vary("cpus", None, None, 4000, 40_000),
            memory_bytes=self.vary("cpus", None, None, None, 200 * GIB),
            gpu_model=self.vary("models", None, None, "h100") if gpus != 0 else None,
        )

    def end(self):
        if self.cluster.running:
            self.cluster.end(self.random.choice(list(self.cluster.running)))

    def wait(self):
        self.cluster.advance(self.random.choice([1, 7, 40, self.vary("days", 300, 3 * DAY)]))

    def cancel(self):
        if self.cluster.queued:
            self.cluster.cancel(self.random.choice(sorted(self.cluster.queued)))

    def set_priority(self):
        if jobs := sorted({*self.cluster.queued, *self.cluster.running}):
            self.cluster.set_priority(self.random.choice(jobs), self.random.randint(-1, 2))

    def fault(self):
        node = self.random.choice(list(self.cluster.floor.hosts.values()))
        if node.excuse:
            self.cluster.connect(node.name)
        elif self.random.choice([False, True]):
            self.cluster.disconnect(node.name, briefly=self.vary("absences", False, True, True))
        else:
            self.cluster.change(node.name, out={} if node.out else {self.random.choice(node.gpus).uuid: "quarantined"})


def test_promises_hold_whatever_happens():
    for seed in range(EXAMPLES):
        source = random.Random(seed)
        share = source.random()
        print("seed", seed)
        Story(source, {each for each in FEATURES if source.random() < share}).tell(source.randint(1, 60))
