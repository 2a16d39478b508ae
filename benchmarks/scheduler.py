"""What a submit and an exit cost the coordinator's core on a large, full fleet, and on a tenth of it.

The core is the real one, driven in virtual time. Nothing is written to a disk or sent to a node.
"""

import heapq
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Bench, Row
from nodeagent.coordinator import events, views
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.gate import check_job
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.gpus.simulated import SimulatedReader, Simulation
from nodeagent.model.attempt import Phase, Report, WorkerReport
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from nodeagent.model.status import JobState
from nodeagent.model.venv import VenvKind, VenvSpec

USERS = 100
SHAPES = {  # With their weights.
    Shape(1, False, 1, 1): 50,
    Shape(1, False, 1, 1, gpu_model="h100"): 10,
    Shape(1, False, 1, 1, memory_bytes=64 << 30): 5,
    Shape(1, False, 0, 1, millicpus=8000): 3,
    Shape(1, False, 2, 1): 8,
    Shape(1, True, 4): 8,
    Shape(12, False, 1, 1): 2,
    Shape(1, True, 8): 9,
    Shape(2, True): 3,
    Shape(8, True, 8): 1.8,
    Shape(32, True, 8): 0.2,
}


class Fleet:
    def __init__(self, nodes: int, queued: int) -> None:
        self.core, self.now, self.random = Core("epoch", FleetSettings()), 0.0, random.Random(1)
        self.times: defaultdict[str, list[float]] = defaultdict(list)
        self._numbers, self._ends = itertools.count(), []
        self._inventories = {each.name: each for each in map(inventory, range(nodes))}
        self.handle(events.Started())
        for each in self._inventories.values():
            self.handle(events.NodeConnected(Observed(each, session="1")))
        while (missing := queued - len(self.core.scheduler.queue.requests)) > 0:
            self.handle(events.ArraySubmitted(tuple(events.Submitted(self.new_job()) for _ in range(missing))))

    def new_job(self) -> Job:
        pick, name = self.random, f"job{next(self._numbers)}"
        [shape] = pick.choices(list(SHAPES), list(SHAPES.values()))
        spec = JobSpec(
            name,
            (GroupSpec(("python", "train.py"), shape, VenvSpec(VenvKind.PROJECT, ".")),),
            Code(in_place="/code"),
            time_limit=None if pick.random() < 0.4 else round(pick.uniform(600, 86_400)),
            priority=pick.choices([-1, 0, 1], [10, 87, 3])[0],
            preemptible=pick.random() < 0.2,
            venv_digest="a lockfile",
        )
        return Job(name, name, f"user{pick.randrange(USERS)}", spec, self.now)

    def submit(self) -> None:
        """From the checks to the status in the reply."""
        job, start = self.new_job(), time.process_time()
        check_job(self.core, job.user, job.spec, {})
        effects = self.core.handle(events.Submitted(job), self.now)
        views.detail(job, self.core)
        self.times["submit"].append(time.process_time() - start)
        self._follow(effects)

    def exit(self) -> None:
        """Its last node's report, which frees the GPUs."""
        self.now, _, job, attempt = heapq.heappop(self._ends)
        if job.attempt is not attempt or job.state.ended:
            return
        for last, (node, bundles) in zip(range(len(attempt.nodes), 0, -1), attempt.nodes.items(), strict=True):
            workers = tuple(WorkerReport(rank, 1, 0) for bundle in bundles for rank in bundle.ranks)
            self.report(node, Report(attempt.id, Phase.ENDED, workers=workers), "exit" if last == 1 else None)

    def report(self, node: str, report: Report, kind: str | None = None) -> None:
        self.handle(events.NodeObserved(Observed(self._inventories[node], (report,), "1")), kind)

    def handle(self, event: events.Event, kind: str | None = None) -> None:
        start = time.process_time()
        effects = self.core.handle(event, self.now)
        self.times[kind or "other"].append(time.process_time() - start)
        self._follow(effects, timed=kind is not None)

    def _follow(self, effects: list[events.Effect], timed: bool = True) -> None:
        while True:
            for job in (self.core.jobs[each.job_id] for each in effects if isinstance(each, events.SaveJob)):
                if job.state.ended:
                    self.core.drop(job.id)
                elif job.attempt and job.state is JobState.PREPARING and not job.attempt.launched:
                    for phase, node in itertools.product((Phase.PREPARED, Phase.RUNNING), job.attempt.nodes):
                        self.report(node, Report(job.attempt.id, phase))
                elif job.attempt and job.state is not JobState.PREPARING:
                    usual = self.random.uniform(0.1, 1) * (job.spec.time_limit or 43_200)
                    lasts = 1 if job.state is JobState.STOPPING else usual
                    heapq.heappush(self._ends, (self.now + lasts, next(self._numbers), job, job.attempt))
            if events.Remind(events.PlacementDue(), 0) not in effects:
                return
            start = time.process_time()
            effects = self.core.handle(events.PlacementDue(), self.now)
            self.times["a further pass" if timed else "other"].append(time.process_time() - start)


def inventory(number: int) -> Inventory:
    simulation, name = Simulation(1, 8, "a100" if number % 4 == 0 else "h100"), f"node-{number}"
    gpus = SimulatedReader(simulation, name).read().gpus
    found = Inventory(name, "127.0.0.2", simulation.cpus * 1000, simulation.memory_bytes, gpus)
    return replace(found, labels={"rack": str(number // 40)})


def measure(nodes: int, rounds: int) -> dict[str, list[float]]:
    """Milliseconds of CPU time, by kind of event, with ten jobs queued for each node."""
    fleet = Fleet(nodes, queued := 10 * nodes)
    for number in range(2 * rounds):
        if number == rounds:  # The first half brings the fleet to a steady state.
            fleet.times.clear()
        fleet.exit()
        while len(fleet.core.scheduler.queue.requests) < queued:
            fleet.submit()
    return {kind: sorted(1000 * each for each in times) for kind, times in fleet.times.items()}


def run(bench: Bench) -> Iterator[Row]:
    sizes = {f"{nodes} nodes": measure(nodes, bench.rounds or 1500) for nodes in (2000, 200)}
    for kind, label in {"submit": "a submit", "exit": "an exit", "a further pass": "a further pass"}.items():
        if samples := {size: times[kind] for size, times in sizes.items() if times.get(kind)}:
            yield Row(label, samples, unit="ms")
            slowest = {size: [times[math.ceil(0.99 * len(times)) - 1]] for size, times in samples.items()}
            yield Row(f"{label}, p99", slowest, unit="ms")
