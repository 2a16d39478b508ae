"""Runs the scheduler over a trace, in virtual time. Jobs start and stop in no time."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from nodeagent.errors import RefusedError
from nodeagent.model.gpu import Gpu
from nodeagent.model.spec import Shape
from nodeagent.scheduler.hosts import Host
from nodeagent.scheduler.placement import place
from nodeagent.scheduler.queue import Queue
from nodeagent.scheduler.request import Demand, Request
from nodeagent.scheduler.scheduler import Pause, Scheduler
from nodeagent.scheduler.state import ANYWHERE, Start


@dataclass(frozen=True)
class TraceJob:
    submit: float  # In seconds, like the other times.
    duration: float
    gpus: int
    time_limit: float | None = None
    user: str = ""


@dataclass(frozen=True)
class Run:
    job: TraceJob
    start: float
    end: float
    gpus: tuple[tuple[int, int], ...]  # Each a node's number and a GPU's index.


class _InArrivalOrder(Scheduler):
    def _moves(self, now: float) -> Iterator[Start]:
        while first := next(self.queue.in_order(lambda user: 0), None):
            if not (bundles := place(first.demand, self.floor.view(ANYWHERE))):
                return
            yield Start(first.id, bundles)


def replay(jobs: Sequence[TraceJob], nodes: int, gpus_per_node: int, policy: str = "default") -> list[Run]:
    """The policy is "default", "fifo" (strict arrival order) or "easy" (arrival order, with backfill)."""
    if (largest := max((job.gpus for job in jobs), default=0)) > nodes * gpus_per_node:
        raise RefusedError(f"a job needs {largest} GPUs, and {nodes}x{gpus_per_node} has {nodes * gpus_per_node}")
    queue = Queue() if policy == "default" else Queue(attrgetter("submitted_at"))
    scheduler = (_InArrivalOrder if policy == "fifo" else Scheduler)(queue=queue)
    for name in map(str, range(nodes)):
        gpus = tuple(Gpu(f"{name}:{index}", index, "GPU", 0) for index in range(gpus_per_node))
        scheduler.floor.set_host(name, Host(name, gpus, 0, 0))

    trace, submitted = sorted(jobs, key=attrgetter("submit")), 0
    ends: list[tuple[float, str]] = []
    runs: list[Run] = []
    while len(runs) < len(trace):
        now = min(trace[submitted].submit if submitted < len(trace) else math.inf, ends[0][0] if ends else math.inf)
        assert now < math.inf, "an idle fleet left a job waiting"
        while ends and ends[0][0] <= now:
            scheduler.remove(heapq.heappop(ends)[1], now)
        while submitted < len(trace) and (job := trace[submitted]).submit <= now:
            user, demand = job.user if policy == "default" else "", _demand(job.gpus, gpus_per_node)
            scheduler.wait(Request(str(submitted), demand, user, job.submit, submitted, job.time_limit))
            submitted += 1
        for start in _starts(scheduler, now):
            job = trace[int(start.job_id)]
            where = tuple((int(bundle.node), index) for bundle in start.bundles for index in bundle.gpus)
            runs.append(Run(job, now, now + min(job.duration, job.time_limit or math.inf), where))
            heapq.heappush(ends, (runs[-1].end, start.job_id))
    return runs


def _starts(scheduler: Scheduler, now: float) -> Iterator[Start]:
    while True:
        decisions = scheduler.decide(now)
        yield from (decision for decision in decisions if isinstance(decision, Start))
        if Pause() not in decisions:
            return


def _demand(gpus: int, per_node: int) -> Demand:
    """Split as evenly as can be over the fewest nodes."""
    nodes = max(-(-gpus // max(per_node, 1)), 1)
    each, with_one_more = divmod(gpus, nodes)
    sizes = ((with_one_more, each + 1), (nodes - with_one_more, each))
    return Demand.of_shapes(*(Shape(count, True, size) for count, size in sizes if count))
