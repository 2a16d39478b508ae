"""Arrays, and jobs that wait for others. Part of the pure core."""

from collections.abc import Iterator

from nodeagent.coordinator.job import Job
from nodeagent.model.status import JobState, Reason


class Chains:
    def __init__(self) -> None:
        self.arrays: dict[str, dict[str, Job]] = {}  # The members that have not ended.
        self._waiting: dict[str, dict[str, Job]] = {}  # By the id of the job, or the array, that they wait for.

    def add(self, job: Job) -> None:
        if job.array_id:
            self.arrays.setdefault(job.array_id, {})[job.id] = job
        for awaited in job.awaits:
            self._waiting.setdefault(awaited, {})[job.id] = job

    def end(self, job: Job) -> Iterator[tuple[Job, str, Reason | None]]:
        """The jobs that need wait no longer, each with the id that it waited for and why it is cancelled, if it is."""
        for awaited in job.awaits:
            self._waiting.get(awaited, {}).pop(job.id, None)
        over = {job.id: True}
        if job.array_id:
            del self.arrays[job.array_id][job.id]
            over[job.array_id] = not self.arrays[job.array_id]
            if over[job.array_id]:
                del self.arrays[job.array_id]
        for name, is_over in over.items():
            if not is_over and job.state is JobState.SUCCEEDED:
                continue
            for waiting in list((self._waiting.pop(name, {}) if is_over else self._waiting.get(name, {})).values()):
                doomed = name in waiting.spec.after and job.state is not JobState.SUCCEEDED
                if (doomed or is_over) and not waiting.state.ended:
                    yield waiting, name, let_down(job.id, job.state) if doomed else None


def let_down(job_id: str, state: JobState) -> Reason:
    how = "failed" if state is JobState.FAILED else "was cancelled"
    return Reason("dependency_failed", f"cancelled, since job {job_id}, which it was to follow, {how}")
