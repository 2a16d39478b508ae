"""Cancels a `--tty` job whose person has gone. Its shell would otherwise hold its GPUs for ever."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from nodeagent.coordinator.events import CancelRequested
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.model.status import JobState
from nodeagent.model.units import format_duration


class Attendance:
    """Time counts only while the coordinator is up, since nobody can attend without it."""

    def __init__(self, fleet: Fleet, patience: float) -> None:
        self._fleet, self._patience = fleet, patience
        self._present: Counter[str] = Counter()  # By job.
        self._countdowns: dict[str, asyncio.TimerHandle] = {}
        fleet.on_job_saved.append(self._review)
        for job in fleet.core.jobs.values():
            self._review(job)

    @contextmanager
    def at(self, job: Job) -> Iterator[None]:
        """Someone is at its terminal, or is trying to reach it on a node that is away."""
        self._present[job.id] += 1
        self._review(job)
        try:
            yield
        finally:
            self._present -= Counter([job.id])
            self._review(job)

    def _review(self, job: Job) -> None:
        deserted = job.spec.terminal is not None and job.state is JobState.RUNNING and not self._present[job.id]
        if deserted and job.id not in self._countdowns:
            self._countdowns[job.id] = asyncio.get_running_loop().call_later(self._patience, self._give_up, job.id)
        elif not deserted and (countdown := self._countdowns.pop(job.id, None)):
            countdown.cancel()

    def _give_up(self, job_id: str) -> None:
        who = f"the coordinator, after {format_duration(self._patience)} with nobody at its terminal"
        self._fleet.handle(CancelRequested(job_id, who))
