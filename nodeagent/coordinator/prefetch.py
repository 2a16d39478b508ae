"""Builds venvs ahead of need. Part of the pure core.

None of this is stored. After a restart, builds that were under way finish by themselves, and new ones find the cache.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, islice

from nodeagent.coordinator.job import Job
from nodeagent.model.attempt import Goal, Launch, Order, Phase, Report
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure, JobState
from nodeagent.scheduler.hosts import Host
from nodeagent.scheduler.request import Demand
from nodeagent.scheduler.scheduler import Scheduler
from nodeagent.scheduler.state import ANYWHERE

PREFETCH_JOBS = 20  # How far into the queue venvs are built ahead,
PREFETCH_NODES = 16  # and on how many nodes for each job, beyond those that it needs.


@dataclass
class Prefetch:
    """The wish that some nodes should have a spec's venvs."""

    id: str  # A queued job's, or that of a user's request.
    spec: JobSpec
    nodes: tuple[str, ...]
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str = ""
    reports: dict[str, Report] = field(default_factory=dict)  # The latest from each node that has begun.

    def done_on(self, node: str) -> bool:
        return node in self.reports and self.reports[node].phase is Phase.ENDED

    def failed_on_all(self, nodes: Sequence[str]) -> Failure | None:
        """The first node's failure, if none of them could build the venvs."""
        failures = [self.reports[node].failure if self.done_on(node) else None for node in nodes]
        return failures[0] if failures and all(each and each.code == "build_failed" for each in failures) else None


@dataclass
class _Build:
    id: str
    prefetch: Prefetch
    goal: Goal = Goal.PREPARE


class _Builds:
    """One prefetch at a time on each node, which leaves a build slot for the job that starts there."""

    def __init__(self, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        self._running: dict[str, _Build] = {}

    def start(self, wanted: Iterable[Prefetch], hosts: Mapping[str, Host]) -> list[str]:
        """Gives each idle node the first prefetch that it has yet to do. Returns those nodes."""
        started = []
        for prefetch in wanted:
            for node in prefetch.nodes:
                if node not in self._running and not prefetch.done_on(node) and node in hosts and hosts[node].reachable:
                    self._running[node] = _Build(self._new_id(), prefetch)
                    started.append(node)
        return started

    def stop(self, prefetch: Prefetch, except_on: Container[str] = ()) -> list[str]:
        """Returns the nodes that must be told."""
        builds = {node: self._running.get(node) for node in prefetch.nodes if node not in except_on}
        stopped = [
            node for node, build in builds.items() if build and build.prefetch is prefetch and build.goal < Goal.STOP
        ]
        for node in stopped:
            self._running[node].goal = Goal.STOP
        return stopped

    def observe(self, node: str, report: Report) -> Prefetch | None:
        build = self._running.get(node)
        if build is None or build.id != report.attempt_id or build.prefetch.reports.get(node) == report:
            return None
        build.prefetch.reports[node] = report
        if report.phase is Phase.ENDED:
            del self._running[node]
        return build.prefetch

    def orders(self, node: str) -> list[Order]:
        if (build := self._running.get(node)) is None:
            return []
        prefetch = build.prefetch
        launch = Launch(prefetch.id, 0, prefetch.spec, (), 0, 0, 0, secrets=prefetch.secrets, user=prefetch.user)
        return [Order(build.id, build.goal, launch if build.goal is Goal.PREPARE else None)]


class Prefetches:
    """Those that users have asked for, and those for the jobs at the front of the queue."""

    def __init__(self, new_id: Callable[[], str], scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.requested: dict[str, Prefetch] = {}
        self._ahead: dict[str, Prefetch] = {}  # By job id.
        self._builds = _Builds(new_id)
        self.orders = self._builds.orders

    def observe(self, node: str, report: Report) -> Prefetch | None:
        """The prefetch that the report is news of, if any."""
        prefetch = self._builds.observe(node, report)
        if prefetch and report.phase is Phase.ENDED and not report.failure:
            self._scheduler.warmed(prefetch.user, prefetch.spec.venv_digest, [node])
        return prefetch

    @property
    def specs(self) -> list[JobSpec]:
        return [prefetch.spec for prefetch in self.requested.values()]

    def specs_for(self, node: str) -> list[JobSpec]:
        return [each.spec for each in (*self.requested.values(), *self._ahead.values()) if node in each.nodes]

    def withdraw(self, prefetch_id: str) -> list[str]:
        """Returns the nodes that must be told, like `plan`."""
        return self._builds.stop(self.requested.pop(prefetch_id))

    def plan(self, jobs: Mapping[str, Job], secrets: Mapping[str, Mapping[str, str]], now: float) -> list[str]:
        told = []
        for job_id, prefetch in list(self._ahead.items()):
            job = jobs.get(job_id)
            if job and job.attempt and job.state is JobState.PREPARING:
                told += self._builds.stop(prefetch, except_on=job.attempt.nodes)  # There it waits for this very build.
            elif job is None or job.state is not JobState.QUEUED:
                told += self._builds.stop(self._ahead.pop(job_id))
        standing = cache(partial(self._scheduler.shares.standing, now=now))
        front = {request.id: request for request in islice(self._scheduler.queue.in_order(standing), PREFETCH_JOBS)}
        new = (jobs[job_id] for job_id in front if job_id not in self._ahead)
        # Only one more in each pass, as it takes a look at every node.
        if job := next((job for job in new if any(venv.needs_building for venv in job.spec.venvs)), None):
            likely = self._likely_nodes(front[job.id].demand)
            self._ahead[job.id] = Prefetch(job.id, job.spec, likely, secrets[job.id], job.user)
        # The order changes with every user's standing, so those that have fallen behind are let go only by and by.
        behind = [job_id for job_id in self._ahead if job_id not in front and jobs[job_id].state is JobState.QUEUED]
        for job_id in behind[:-PREFETCH_JOBS]:
            told += self._builds.stop(self._ahead.pop(job_id))
        ahead = [self._ahead[job_id] for job_id in front if job_id in self._ahead]
        return told + self._builds.start([*self.requested.values(), *ahead], self._scheduler.floor.hosts)

    def _likely_nodes(self, demand: Demand) -> tuple[str, ...]:
        """Enough to hold the job and some more: those reserved for it, and then the emptiest."""
        floor = self._scheduler.floor
        able = set[str]().union(*(floor.whole.offers(bundle).names() for _, _, bundle in demand.own))
        reserved = floor.reservation.needs if floor.reservation and floor.reservation.request.demand is demand else {}

        now_free = floor.view(ANYWHERE).free

        def rank(node: str) -> tuple[bool, int, str]:
            return node not in reserved, -len(free.gpus) if (free := now_free(node)) else 1, floor.hosts[node].order

        ranked = sorted(able, key=rank)
        gpus = accumulate(len(floor.hosts[node].gpus) for node in ranked)
        by_gpus = next((count for count, so_far in enumerate(gpus, 1) if so_far >= floor.size(demand)), len(ranked))
        needed = max(by_gpus, *(shape.bundles for shape in demand.shapes if shape.spread), 1)
        return tuple(ranked[: needed + PREFETCH_NODES])
