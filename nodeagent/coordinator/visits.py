"""Takes users inside running jobs. Whether they may enter is for the caller to check."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from dataclasses import replace

from nodeagent.coordinator import ranks, views
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.relay import merged
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model import visit
from nodeagent.model.node import Piece
from nodeagent.model.spec import Terminal, validate_command, validate_terminal
from nodeagent.model.stacks import ACTOR, RANK, Stack
from nodeagent.model.status import JobState
from nodeagent.model.visit import WINDOW_BYTES, Input, VisitQuery
from nodeagent.wire.channel import CHUNK_BYTES

RAY_PORT, RAY_DASHBOARD_PORT = 6379, 8265

_STACKS_PATIENCE = 20.0


def execute(
    fleet: Fleet,
    job: Job,
    command: Sequence[str],
    terminal: Terminal | None,
    inputs: AsyncIterable[Input],
    group: str | None = None,
    rank: int | None = None,
) -> AsyncGenerator[Piece]:
    """Runs a command or, with none, types at the job's own terminal."""
    attempt = _running(fleet, job)
    validate_terminal(terminal)
    if command or job.spec.terminal is None:
        validate_command(command)
    node, number = _locate(job, attempt, group, rank)
    query = VisitQuery(attempt.id, visit.EXEC if command else visit.KEYBOARD, number, tuple(command), terminal)
    return _converse(fleet, node, query, inputs)


def forward(
    fleet: Fleet, job: Job, port: int, inputs: AsyncIterable[Input], group: str | None = None, rank: int | None = None
) -> AsyncGenerator[Piece]:
    """One TCP connection. At a Ray head, Ray's usual ports stand for the ones that it has leased."""
    attempt = _running(fleet, job)
    if not 0 < port < 65536:
        raise RefusedError(f"a port is from 1 to 65535, not {port}")
    node, _ = _locate(job, attempt, group, rank)
    if job.spec.ray and not job.spec.outside_head and node == attempt.bundles[0].node:
        port = {RAY_PORT: attempt.first.port, RAY_DASHBOARD_PORT: attempt.first.dashboard_port}.get(port) or port
    return _converse(fleet, node, VisitQuery(attempt.id, visit.FORWARD, port=port), inputs)


def stacks(fleet: Fleet, job: Job) -> AsyncGenerator[Stack]:
    """A node that gives none hides no other's: its ranks come with the reason."""
    attempt, spec = _running(fleet, job), job.spec

    def excused(node: str, problem: str) -> list[Stack]:
        if spec.ray:
            return [Stack(node, ACTOR, problem=problem)]
        exits = {worker.rank: worker.exit_code for worker in attempt.report_of(node).workers}
        return [
            Stack(
                node,
                RANK,
                *ranks.within_group(spec, attempt, rank),
                problem=problem if exits.get(rank) is None else f"it exited with code {exits[rank]}",
            )
            for bundle in attempt.nodes[node]
            for rank in bundle.ranks
        ]

    async def of(node: str) -> AsyncGenerator[Stack]:
        try:
            asking = _ask(fleet, node, VisitQuery(attempt.id, visit.STACKS), asyncio.Queue())
            async with asyncio.timeout(_STACKS_PATIENCE), aclosing(asking) as pieces:
                found = [replace(piece.stack, node=node) async for piece in pieces if piece.stack]
        except (NodeagentError, TimeoutError) as error:
            found = excused(node, error.message if isinstance(error, NodeagentError) else f"{node} did not answer")
        for stack in found:
            yield stack

    return merged(map(of, attempt.nodes), at_once=True)


def _running(fleet: Fleet, job: Job) -> Attempt:
    if job.state.ended:
        raise RefusedError(f"job {job.id} has ended: it {job.state.replace('cancelled', 'was cancelled')}")
    if job.state not in (JobState.RUNNING, JobState.STOPPING) or job.attempt is None:
        reason = views.summary(job, fleet.core).reason
        raise RefusedError(f"job {job.id} is not running yet: {reason}", hint="again once it runs")
    return job.attempt


def _locate(job: Job, attempt: Attempt, group: str | None, rank: int | None) -> tuple[str, int | None]:
    """The node, and its own number for that worker or, under Ray, for that bundle."""
    groups = [each.name for each in job.spec.groups]
    if group not in (None, *groups):
        raise RefusedError(f"job {job.id} has no group {group!r:.80}", hint=f"--group {' or '.join(groups)}")
    numbers = range(len(attempt.bundles)) if job.spec.ray else ranks.of_group(job.spec, attempt, group)
    if not 0 <= (rank or 0) < len(numbers):
        whose = f"the group {group or groups[0]} of job {job.id}" if len(groups) > 1 else f"job {job.id}"
        what = "bundle" if job.spec.ray else "rank"
        raise RefusedError(f"{whose} has no {what} {rank}; its last is {len(numbers) - 1}")
    if job.spec.ray:
        return attempt.bundles[rank or 0].node, rank
    number = numbers[rank or 0]
    return next(bundle.node for bundle in attempt.bundles if number in bundle.ranks), number


def _ask(fleet: Fleet, node: str, query: VisitQuery, outbox: asyncio.Queue[Input | None]) -> AsyncGenerator[Piece]:
    if node in fleet.links.connected and not fleet.core.nodes[node].inventory.takes_visits:
        raise RefusedError(f"the agent of {node} is too old to let anyone into a job", hint="upgrade it")
    return fleet.links.ask(node, outbox, visit=query)


async def _converse(fleet: Fleet, node: str, query: VisitQuery, inputs: AsyncIterable[Input]) -> AsyncGenerator[Piece]:
    """The first piece only says that the visit has begun. No input is read before that."""
    feeder = _Feeder(inputs)
    try:
        async with aclosing(_ask(fleet, node, query, feeder.outbox)) as pieces:
            async for piece in pieces:
                if piece.offset:
                    feeder.on_taken(piece.offset)
                else:
                    yield piece
                    feeder.start()
    except NodeagentError as error:
        raise feeder.refusal or error from None
    finally:
        feeder.stop()


class _Feeder:
    """Passes input on, as fast as the job takes it."""

    def __init__(self, inputs: AsyncIterable[Input]) -> None:
        self.outbox: asyncio.Queue[Input | None] = asyncio.Queue(maxsize=8)
        self.refusal: NodeagentError | None = None
        self._inputs, self._in_flight, self._taken = inputs, 0, asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._feed())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def on_taken(self, size: int) -> None:
        self._in_flight -= size
        self._taken.set()

    async def _feed(self) -> None:
        try:
            async for message in self._inputs:
                if len(message.data) > CHUNK_BYTES:
                    raise RefusedError("one message of input holds at most 256 KiB")
                validate_terminal(message.resize)
                while message.data and self._in_flight >= WINDOW_BYTES:
                    self._taken.clear()
                    await self._taken.wait()
                self._in_flight += len(message.data)
                await self.outbox.put(message)
        except NodeagentError as error:
            self.refusal = error
            await self.outbox.put(None)
