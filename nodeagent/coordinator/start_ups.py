"""Times each job's way from the queue to its first worker, for the metrics. Nothing of it is stored."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Metric

from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.job import Job
from nodeagent.metrics import START_UP_BUCKETS, Durations, counter
from nodeagent.model.attempt import Goal

_WAIT_BUCKETS = (1, 10, 60, 300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)
_PREPARE, _RAY, _WORKERS = _PHASES = ("prepare", "ray", "workers")


@dataclass
class _Clock:
    attempt_id: str | None  # None while the job is queued.
    since: float  # When the wait began, or the first of the phases.
    phases: tuple[str, ...] = ()  # Those that have yet to end.


class StartUps:
    def __init__(self, jobs: Iterable[Job]) -> None:
        """Those of the `jobs` that were placed before the coordinator started are timed from their next attempt on."""
        self._clocks = {job.id: _Clock(job.attempt.id, 0.0) for job in jobs if job.attempt}
        self._venvs: Counter[tuple[str, str]] = Counter()  # By node and result.
        self._waits = Durations(
            "nodeagent_queue_wait_seconds", "The time that a job was queued for before it was placed.", _WAIT_BUCKETS
        )
        self._phases = Durations(
            "nodeagent_startup_phase_seconds",
            "The time that a phase of an attempt's start took, over all of its nodes.",
            START_UP_BUCKETS,
            [{"phase": phase} for phase in _PHASES],
        )

    def observe(self, job: Job, now: float) -> None:
        """Takes a job after each change. One change may have taken it through several steps."""
        clock, attempt = self._clocks.pop(job.id, None) or _Clock(None, queued_at(job)), job.attempt
        if attempt is None:
            clock = _Clock(None, now) if clock.attempt_id else clock
        else:
            if attempt.id != clock.attempt_id:
                self._waits.observe(0.0 if clock.attempt_id else now - clock.since)
                clock = _Clock(attempt.id, now, _PHASES if job.spec.ray else (_PREPARE, _WORKERS))
            self._close_phases(clock, job, attempt, now)
        if not job.state.ended:
            self._clocks[job.id] = clock

    def families(self, nodes: Iterable[str]) -> Iterator[Metric]:
        yield self._waits.family()
        yield self._phases.family()
        yield counter(
            "nodeagent_venv_cache_lookups_total",
            "Attempts that found their venv in the node's cache, or had to build it.",
            (({"node": n, "result": result}, self._venvs[n, result]) for n in nodes for result in ("hit", "miss")),
        )

    def _close_phases(self, clock: _Clock, job: Job, attempt: Attempt, now: float) -> None:
        started = attempt.started_at is not None
        over = {_PREPARE: attempt.launched, _RAY: started or attempt.goal is Goal.RUN, _WORKERS: started}
        while clock.phases and over[phase := clock.phases[0]]:
            self._phases.observe(now - clock.since, phase=phase)
            clock.since, clock.phases = now, clock.phases[1:]
            if phase == _PREPARE:
                nodes = {b.node for b in attempt.bundles if job.spec.groups[b.group].venv.needs_building}
                self._venvs.update((node, "miss" if attempt.report_of(node).venv_built else "hit") for node in nodes)


def queued_at(job: Job) -> float:
    """The time that an earlier attempt ran for is no wait."""
    return (job.past[-1].ended_at if job.past else None) or job.submitted_at
