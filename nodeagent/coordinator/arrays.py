"""An array as a whole: the jobs that one submission made."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from nodeagent.coordinator.job import Job
from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.model.status import JobState, JobStatus
from nodeagent.model.units import counted, format_size

_MAX_BYTES = 128 << 20  # Each member stores the spec.
_ACTIVE = (JobState.PREPARING, JobState.RUNNING, JobState.STOPPING)


class Member(NamedTuple):
    id: str
    state: JobState
    exit_code: int | None
    started_at: float | None
    ended_at: float | None


@dataclass(frozen=True)
class JobArray:
    id: str
    sample: Job  # One that has not ended, if there is any.
    members: list[Member]  # By index.

    @property
    def state(self) -> JobState:
        states = {JobState.RUNNING if each.state in _ACTIVE else each.state for each in self.members}
        first_of = (JobState.RUNNING, JobState.QUEUED, JobState.FAILED, JobState.CANCELLED, JobState.SUCCEEDED)
        return next(state for state in first_of if state in states)

    def status(self, of_sample: JobStatus) -> JobStatus:
        state, counts = self.state, Counter(each.state for each in self.members)
        reason = f"{counted(len(self.members), 'job')}: " + ", ".join(f"{counts[s]} {s}" for s in JobState if counts[s])
        explained = state is JobState.QUEUED or (state.ended and of_sample.reason_code == "dependency_failed")
        return replace(
            of_sample,
            id=self.id,
            state=state,
            reason=f"{reason}; {of_sample.reason}" if explained else reason,
            reason_code=of_sample.reason_code if explained else state.value,
            started_at=min((each.started_at for each in self.members if each.started_at), default=None),
            ended_at=max(each.ended_at or 0 for each in self.members) if state.ended else None,
            exit_code=next((each.exit_code for each in self.members if each.exit_code), 0) if state.ended else None,
            attempt=None,
            failure=None,
            array_index=None,
        )


def expand(job: Job) -> list[Job]:
    """The job itself, unless it asks for an array."""
    if (array := job.spec.array) is None:
        return [job]
    if (size := array.size * len(codec.dumps(job.spec))) > _MAX_BYTES:
        message = (
            f"{array.size} copies of this job take {format_size(size)}, and the limit is {format_size(_MAX_BYTES)}"
        )
        raise RefusedError(message, hint="files in the project in place of long variables or arguments")
    shared = {"NODEAGENT_ARRAY_ID": job.id, "NODEAGENT_ARRAY_SIZE": str(array.size)}
    return [
        replace(
            job,
            id=f"{job.id}_{index}",
            request_id=f"{job.request_id}/{job.id}_{index}" if index else job.request_id,
            spec=replace(job.spec, env={**job.spec.env, **shared, "NODEAGENT_ARRAY_INDEX": str(index)}),
            array_id=job.id,
        )
        for index in range(array.size)
    ]


def index_of(job: Job) -> int | None:
    return int(job.id.rpartition("_")[2]) if job.array_id else None


def member(job: Job) -> Member:
    return Member(job.id, job.state, job.exit_code, job.started_at, job.ended_at)
