"""Lists the jobs that a user asks for."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nodeagent.coordinator import views
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.errors import RefusedError
from nodeagent.model.status import JobState, JobStatus
from nodeagent.scheduler.explain import Explainer

_MAX_PATTERN = 256
_BREATH = 200  # Jobs between two turns for everything else.


@dataclass(frozen=True)
class Filter:
    ended_too: bool = False
    states: frozenset[JobState] = frozenset()
    user: str | None = None
    name: str | None = None  # Or a glob pattern.
    array: str | None = None

    def passes(self, job: Job) -> bool:
        named = self.name in (None, job.spec.name) or fnmatchcase(job.spec.name, self.name or "")
        return named and self.user in (None, job.user) and (not self.states or job.state in self.states)


async def jobs(fleet: Fleet, wanted: Filter, asker: str) -> AsyncIterator[tuple[Job, JobStatus]]:
    if len(wanted.name or "") > _MAX_PATTERN:
        raise RefusedError(f"a name to look for is at most {_MAX_PATTERN} characters")
    array = None if wanted.array is None else fleet.find(wanted.array, asker)
    if isinstance(array, Job):
        raise RefusedError(f"job {array.id} is not an array", hint=f"nodeagent status {array.id}")
    ended_too = wanted.ended_too or any(state.ended for state in wanted.states)
    explainer = Explainer(fleet.core.scheduler, time.time())
    for count, job in enumerate(fleet.jobs(ended_too, array.id if array else None), start=1):
        if wanted.passes(job):
            yield job, views.summary(job, fleet.core, explainer)
        if count % _BREATH == 0:
            await asyncio.sleep(0)
