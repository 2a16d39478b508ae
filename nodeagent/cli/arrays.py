"""An array's jobs, shown as one."""

import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nodeagent.cli.common import one_line, say
from nodeagent.cli.report import outcome, whereabouts
from nodeagent.client.client import Client
from nodeagent.errors import NodeagentError
from nodeagent.model.status import JobState, JobStatus, LogChunk

_AT_ONCE = 128  # Each log takes one of the calls that a user may have under way.
_MOST_FAILURES = 3


def folded(jobs: Sequence[JobStatus]) -> list[JobStatus]:
    """With one entry for each array, where its first job was. That counts only the jobs that are listed."""
    families: dict[str, list[JobStatus]] = {}
    for job in jobs:
        families.setdefault(job.array_id or job.id, []).append(job)
    return [_whole(name, members) if members[0].array_id else members[0] for name, members in families.items()]


def _whole(array_id: str, members: Sequence[JobStatus]) -> JobStatus:
    counts = Counter(member.state for member in members)
    active = [member for member in members if not member.state.ended and member.state != "queued"]
    others = (JobState.QUEUED, JobState.FAILED, JobState.CANCELLED, JobState.SUCCEEDED)
    state = JobState.RUNNING if active else next(state for state in others if counts[state])
    next_up = min((each for each in members if each.position), key=lambda each: each.position or 0, default=members[0])
    tally = ", ".join(f"{counts[each]} {each}" for each in JobState if counts[each])
    return replace(
        next_up,
        id=array_id,
        state=state,
        reason=f"an array of {next_up.array_size}: {tally}" + (f"; {next_up.reason}" if state == "queued" else ""),
        gpu_count=sum(member.gpu_count or 0 for member in active) if active else next_up.gpu_count,
        simulated=any(member.simulated for member in members),
        started_at=min((member.started_at for member in members if member.started_at), default=None),
        ended_at=max(member.ended_at or 0 for member in members) if state.ended else None,
    )


def epilogue(client: Client, array: JobStatus) -> Iterator[str]:
    """Where the outputs are, and the first failures."""
    members = client.jobs(array=array)
    if ran := next((job for job in members if job.started_at), None):
        yield from (f"job {ran.id}: {line}" for line in whereabouts(client.status(ran)))
    failed = [job for job in members if job.state == "failed"]
    yield from map(outcome, failed[:_MOST_FAILURES])
    if len(failed) > _MOST_FAILURES:
        yield f"for the other failures: nodeagent jobs --array {array.id} --state failed"


class ArrayOutput:
    """What all of an array's jobs write, each chunk with its job's id, until the array has ended."""

    def __init__(self, client: Client, array: JobStatus) -> None:
        self._client, self._array = client, array
        self._indexes = iter(range(array.array_size or 0))  # In the order that they start in.
        self._never_placed: set[int | None] = set()
        self._chunks: queue.Queue[tuple[str, LogChunk] | None] = queue.Queue(maxsize=64)

    def __iter__(self) -> Iterator[tuple[str, LogChunk]]:
        tasks = [self._watch, *[self._read] * min(self._array.array_size or 0, _AT_ONCE)]
        for task in tasks:
            threading.Thread(target=task, daemon=True).start()
        for _ in tasks:
            yield from iter(self._chunks.get, None)

    def _watch(self) -> None:
        try:
            said = None
            for status in self._client.watch(self._array):
                if status.state != said and not status.state.ended:
                    said = status.state
                    say(one_line(f"array {status.id}: {status.reason}"))
            # After a cancel there may be thousands, and asking each for its logs would take minutes.
            self._never_placed = {job.array_index for job in self._client.jobs(array=status) if not job.attempt}
        except NodeagentError as error:
            say(f"array {self._array.id}: {error.message}")
        finally:
            self._chunks.put(None)

    def _read(self) -> None:
        try:
            for index in self._indexes:
                if index not in self._never_placed:
                    self._read_one(replace(self._array, id=f"{self._array.id}_{index}", attempt=None))
        finally:
            self._chunks.put(None)

    def _read_one(self, member: JobStatus) -> None:
        try:
            for chunk in self._client.logs(member, follow=True):
                self._chunks.put((member.id, chunk))
        except NodeagentError as error:
            say(f"the logs of job {member.id} are incomplete: {error.message}")
