"""Keeps the scheduler's picture in step with the jobs and the nodes. Part of the pure core."""

import itertools
import math

from nodeagent.coordinator import retries
from nodeagent.coordinator.job import Job
from nodeagent.model.limits import Policy
from nodeagent.model.status import JobState
from nodeagent.scheduler.hosts import by_node
from nodeagent.scheduler.request import Demand, Holding, Request
from nodeagent.scheduler.scheduler import Scheduler


class Line:
    def __init__(self, policy: Policy) -> None:
        self.scheduler = Scheduler(policy)
        self._arrivals: dict[str, int] = {}  # By job id. A retried job keeps its place.
        self._count = itertools.count()

    def sync(self, job: Job, now: float) -> None:
        if job.state.ended:
            self.scheduler.remove(job.id, now)
            self._arrivals.pop(job.id, None)
            return
        self._arrivals.setdefault(job.id, next(self._count))
        if job.attempt:
            self._hold(job, now)
            return
        if job.id in self.scheduler.floor.holdings or not job.may_start:
            self.scheduler.remove(job.id, now)
        if job.may_start:
            self.scheduler.wait(self.request(job))

    def request(self, job: Job) -> Request:
        spec, most = job.spec, job.spec.array.max_running if job.spec.array else None
        return Request(
            id=job.id,
            demand=Demand.of(spec),
            user=job.user,
            submitted_at=job.submitted_at,
            arrival=self._arrivals[job.id] if job.id in self._arrivals else next(self._count),
            time_limit=spec.time_limit,
            grace=spec.grace,
            priority=spec.priority,
            preemptible=spec.preemptible,
            array=job.array_id if most else None,
            max_running=most,
            avoid=retries.suspects(job.past),
            venv=spec.venv_digest,
        )

    def _hold(self, job: Job, now: float) -> None:
        attempt, request, last = job.attempt, self.request(job), self.scheduler.floor.holdings.get(job.id)
        assert attempt is not None
        since, leaving = attempt.started_at or now, job.state is JobState.STOPPING
        stopped = last.until if last and last.leaving else now + request.grace
        until = min(since + request.span, stopped if leaving else math.inf)
        parts = last.parts if last else by_node(attempt.bundles)
        self.scheduler.hold(Holding(request, parts, since, until, leaving, attempt.borrowed_from), now)
        if attempt.launched:
            self.scheduler.warmed(job.user, request.venv, attempt.nodes)
