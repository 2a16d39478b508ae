"""Brings an attempt's logs from its nodes or, where a node cannot give them, their ends from the database."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from nodeagent.coordinator import ranks
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.relay import attempt_of, merged
from nodeagent.errors import NotFoundError, UnavailableError
from nodeagent.model.attempt import SETUP_LOG, Goal
from nodeagent.model.node import LogsQuery, Piece
from nodeagent.model.status import LogChunk
from nodeagent.model.units import format_size
from nodeagent.wire.convert import to_bytes

_RETURN_PATIENCE = 10.0  # Seconds that a follower waits for an offline node once the attempt has ended there.


async def read_logs(
    fleet: Fleet,
    name: str,
    *,
    number: int | None = None,
    group: str | None = None,
    rank: int | None = None,
    follow: bool = False,
    resume: Sequence[LogChunk] = (),
    tail: int = 0,
    containing: str = "",
) -> AsyncGenerator[LogChunk]:
    """`tail` and `containing` are as in a LogsQuery."""
    job = fleet.job(name)
    groups = [each.name for each in job.spec.groups]
    if group not in (None, *groups):
        raise NotFoundError(f"job {job.id} has no group {group!r}", hint=f"--group {' or '.join(groups)}")
    attempt = await _once_running(fleet, job, number or len(job.attempts) or 1) if follow else attempt_of(job, number)
    if attempt is None:
        return
    queries = _queries(job, attempt, group, rank)
    if tail or containing:
        queries = {node: replace(query, tail=tail, containing=containing) for node, query in queries.items()}
    logs = [_NodeLogs(fleet, job, attempt, node, query, resume) for node, query in queries.items()]
    at_once = follow and not _is_over(job, attempt)
    async with aclosing(merged([log.read(follow) for log in logs], at_once=at_once)) as chunks:
        async for chunk in chunks:
            yield chunk


async def follow_retries(fleet: Fleet, job: Job) -> AsyncGenerator[LogChunk]:
    """From the latest attempt to the last. Only in that one is an offline node an error."""
    number = len(job.attempts) or 1
    while not job.state.ended or number <= len(job.attempts):
        try:
            async with aclosing(read_logs(fleet, job.id, number=number, follow=True)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except UnavailableError:
            if job.state.ended and number == len(job.attempts):
                raise
        number += 1


def _queries(job: Job, attempt: Attempt, group: str | None, rank: int | None) -> dict[str, LogsQuery]:
    """For each node that has some of what is wanted. A group's logs come with its nodes' set-up logs."""
    several = len(job.spec.groups) > 1
    if rank is None and not (several and group):
        return dict.fromkeys(attempt.nodes, LogsQuery(attempt.id))
    theirs = ranks.of_group(job.spec, attempt, group)
    held = {node: [r for b in bundles for r in b.ranks if r in theirs] for node, bundles in attempt.nodes.items()}
    if rank is None:
        return {node: LogsQuery(attempt.id, names=(SETUP_LOG, *map(str, own))) for node, own in held.items() if own}
    if job.spec.cluster:
        raise NotFoundError(f"job {job.id} is a lasting cluster, and has no ranks", hint="ray job logs")
    if not 0 <= rank < len(theirs):
        whose = f"the group {group or job.spec.group.name} of job {job.id}" if several else f"job {job.id}"
        raise NotFoundError(f"{whose} has no rank {rank}; its ranks are 0 to {len(theirs) - 1}")
    return {node: LogsQuery(attempt.id, str(theirs[rank])) for node, own in held.items() if theirs[rank] in own}


async def _once_running(fleet: Fleet, job: Job, number: int) -> Attempt | None:
    """Until then, a node may still decline it, and another placement get its number."""
    async with aclosing(fleet.watch(job.id)) as changes:
        async for _ in changes:
            attempt = job.attempts[number - 1] if 0 < number <= len(job.attempts) else None
            if attempt and (_is_over(job, attempt) or (attempt.launched and attempt.goal >= Goal.RUN)):
                return attempt
    return None


def _is_over(job: Job, attempt: Attempt) -> bool:
    return job.state.ended or attempt is not job.attempt


class _NodeLogs:
    def __init__(
        self, fleet: Fleet, job: Job, attempt: Attempt, node: str, query: LogsQuery, resume: Sequence[LogChunk]
    ) -> None:
        self._fleet, self._job, self._attempt, self._node = fleet, job, attempt, node
        self._query = query
        self._offsets = {self._name_of(at): at.offset for at in resume if at.node == node}

    async def read(self, follow: bool) -> AsyncGenerator[LogChunk]:
        query = replace(self._query, offsets=self._offsets, follow=follow, eager=self._job.spec.terminal is not None)
        while True:
            try:
                async with aclosing(self._fleet.links.ask(self._node, logs=query)) as pieces:
                    async for piece in pieces:
                        yield self._chunk(piece)
            except UnavailableError:
                if follow and await self._returns():
                    continue
                for piece in self._kept_ends(f"are on {self._node}, which is offline"):
                    yield self._chunk(piece)
                raise
            for piece in self._kept_ends(f"are no longer on {self._node}"):
                yield self._chunk(piece)
            return

    async def _returns(self) -> bool:
        """Waits for the node, unless it has been given up on."""
        await asyncio.sleep(0.1)  # A broken answer can be noticed before the broken link is.
        deadline = time.monotonic() + _RETURN_PATIENCE
        while self._node not in self._fleet.links.connected:
            over = _is_over(self._job, self._attempt)
            if self._node in self._attempt.written_off or (over and time.monotonic() > deadline):
                return False
            await self._fleet.links.wait_for(self._node, 0.5)
        return True

    def _kept_ends(self, whereabouts: str) -> Iterator[Piece]:
        """What the coordinator has beyond what was read. A search does not tell how far that is."""
        for end in () if self._query.containing else self._fleet.store.log_ends(self._attempt.id, self._node):
            read = self._offsets.get(end.name, 0)
            if self._query.wants(end.name) and (data := to_bytes(end.text)[max(read - end.offset, 0) :]):
                if end.offset > read:
                    notice = f"\n[nodeagent: the {format_size(end.offset - read)} before this {whereabouts}]\n".encode()
                    yield Piece(notice, end.name, max(end.offset - len(notice), 0))
                yield Piece(data, end.name, max(end.offset, read))

    def _chunk(self, piece: Piece) -> LogChunk:
        self._offsets[piece.name] = piece.offset + len(piece.data)
        number = None if piece.name == SETUP_LOG else int(piece.name)
        group, rank = ranks.within_group(self._job.spec, self._attempt, number)
        return LogChunk(self._node, rank, piece.offset, piece.data, self._attempt.number, group)

    def _name_of(self, chunk: LogChunk) -> str:
        first = ranks.of_group(self._job.spec, self._attempt, chunk.group).start
        return SETUP_LOG if chunk.rank is None else str(first + chunk.rank)
