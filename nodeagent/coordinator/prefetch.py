"""Builds venvs ahead of need. Part of the pure core.

None of this is stored. After a restart, builds that were under way finish by themselves, and new ones find the cache.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import Node
from nodeagent.model.attempt import Goal, Launch, Order, Phase, Report
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure, JobState
from nodeagent.scheduler.placement import candidates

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

    def start(self, wanted: Iterable[Prefetch], ready: Container[str]) -> list[str]:
        """Gives each idle node the first prefetch that it has yet to do. Returns those nodes."""
        started = []
        for prefetch in wanted:
            for node in prefetch.nodes:
                if node in ready and node not in self._running and not prefetch.done_on(node):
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
        """The prefetch that the report is news of, if any."""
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

    def __init__(self, new_id: Callable[[], str]) -> None:
        self.requested: dict[str, Prefetch] = {}
        self._ahead: dict[str, Prefetch] = {}  # By job id.
        self._builds = _Builds(new_id)
        self.observe, self.orders = self._builds.observe, self._builds.orders

    @property
    def specs(self) -> list[JobSpec]:
        return [prefetch.spec for prefetch in self.requested.values()]

    def specs_for(self, node: str) -> list[JobSpec]:
        return [each.spec for each in (*self.requested.values(), *self._ahead.values()) if node in each.nodes]

    def withdraw(self, prefetch_id: str) -> list[str]:
        """Returns the nodes that must be told, like `plan`."""
        return self._builds.stop(self.requested.pop(prefetch_id))

    def plan(self, jobs: Mapping[str, Job], secrets: Mapping[str, Mapping[str, str]], nodes: list[Node]) -> list[str]:
        told = []
        for job_id, prefetch in list(self._ahead.items()):
            job = jobs.get(job_id)
            if job and job.attempt and job.state is JobState.PREPARING:
                told += self._builds.stop(prefetch, except_on=job.attempt.nodes)  # There it waits for this very build.
            elif job is None or job.state is not JobState.QUEUED:
                told += self._builds.stop(self._ahead.pop(job_id))
        for job in islice((job for job in jobs.values() if job.may_start), PREFETCH_JOBS):
            if job.id not in self._ahead and any(venv.needs_building for venv in job.spec.venvs):
                likely = candidates(job.spec.group.shape, [node.room() for node in nodes], PREFETCH_NODES)
                self._ahead[job.id] = Prefetch(job.id, job.spec, likely, secrets[job.id], job.user)
        ahead = [each for each in self._ahead.values() if jobs[each.id].state is JobState.QUEUED]
        if wanted := [*self.requested.values(), *ahead]:
            told += self._builds.start(wanted, {node.name for node in nodes if node.connected})
        return told
