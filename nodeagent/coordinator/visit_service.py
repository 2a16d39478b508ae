"""The part of the users' gRPC service that goes inside a job."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext
from typing import TypeVar

from nodeagent.coordinator import visits
from nodeagent.coordinator.access import caller
from nodeagent.coordinator.attendance import Attendance
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.errors import RefusedError
from nodeagent.model.node import Piece
from nodeagent.model.spec import Terminal
from nodeagent.model.visit import STDERR, Input
from nodeagent.wire.convert import from_bytes, from_wire, optional, to_wire
from nodeagent.wire.server import Context
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import visit_pb2

R = TypeVar("R", pb.ExecRequest, pb.ForwardRequest)


class VisitService:
    _fleet: Fleet
    _attendance: Attendance

    async def Exec(self, requests: AsyncIterator[pb.ExecRequest], context: Context) -> AsyncIterator[pb.Output]:
        first = await _opening(requests)
        job, command = self._own(first.job), [from_bytes(word) for word in first.command]
        caller().notes["program"] = command[0] if command else ""  # Its arguments may hold secrets.
        terminal = from_wire(Terminal, first.terminal) if first.HasField("terminal") else None
        group, rank = optional(first, "group"), optional(first, "rank")
        with nullcontext() if command else self._attendance.at(job):
            pieces = visits.execute(self._fleet, job, command, terminal, _inputs(requests), group, rank)
            async with aclosing(pieces):
                async for piece in pieces:
                    yield _output(piece)

    async def Forward(self, requests: AsyncIterator[pb.ForwardRequest], context: Context) -> AsyncIterator[pb.Output]:
        first = await _opening(requests)
        job, group, rank = self._own(first.job), optional(first, "group"), optional(first, "rank")
        caller().notes["port"] = str(first.port)
        async with aclosing(visits.forward(self._fleet, job, first.port, _inputs(requests), group, rank)) as pieces:
            async for piece in pieces:
                yield _output(piece)

    async def GetStacks(self, request: pb.JobRequest, context: Context) -> AsyncIterator[visit_pb2.Stack]:
        async with aclosing(visits.stacks(self._fleet, self._own(request.job))) as stacks:
            async for stack in stacks:
                yield to_wire(visit_pb2.Stack, stack)

    def _own(self, name: str) -> Job:
        return caller().require_own(self._fleet.job(name, caller().name))


async def _opening(requests: AsyncIterator[R]) -> R:
    async for request in requests:
        return request
    raise RefusedError("the first request must name a job")


async def _inputs(requests: AsyncIterator[R]) -> AsyncGenerator[Input]:
    async for request in requests:
        yield from_wire(Input, request.input)


def _output(piece: Piece) -> pb.Output:
    return pb.Output(data=piece.data, is_stderr=piece.name == STDERR, exit_code=piece.exit_code)
