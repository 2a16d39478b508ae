"""The gRPC service for agents."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

import grpc

from nodeagent.coordinator.enrolment import Enrolment, calling_node
from nodeagent.coordinator.events import NodeConnected, NodeDisconnected, NodeObserved
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.gate import check_newcomer
from nodeagent.errors import DeniedError, RefusedError
from nodeagent.model.node import Desired, Observed, Piece
from nodeagent.wire.convert import from_wire, to_wire
from nodeagent.wire.server import Context
from nodeagent.wire.v1 import control_pb2 as pb
from nodeagent.wire.v1 import visit_pb2
from nodeagent.wire.v1.control_pb2_grpc import ControlServicer

log = logging.getLogger(__name__)


class ControlService(ControlServicer):
    def __init__(self, fleet: Fleet, enrolment: Enrolment | None) -> None:
        self._fleet, self._enrolment = fleet, enrolment

    async def Attach(self, requests: AsyncIterator[pb.Observed], context: Context) -> AsyncIterator[pb.AttachResponse]:
        fleet = self._fleet
        if (greeting := await anext(aiter(requests), None)) is None:
            return
        first = _observed(greeting, calling_node())
        node = first.inventory.name
        check_newcomer(fleet.core, first)
        link = fleet.links.attach(node)
        fleet.handle(NodeConnected(first))
        log.info("%s connected, with %d GPUs", node, len(first.inventory.gpus))

        sent: Desired | None = None

        async def listen() -> None:
            last, observed = greeting, first
            async for message in requests:
                # The inventory is most of a message, and seldom changes.
                same = {"inventory": observed.inventory} if message.inventory == last.inventory else {}
                last, observed = message, _observed(message, node, **same)
                fleet.handle(NodeObserved(observed))
                fleet.readings.record(fleet.core.nodes[node], time.time())
                if fleet.unsaved and sent and sent.heartbeat:
                    link.send_desired()

        listener = asyncio.create_task(listen())
        listener.add_done_callback(lambda _: link.outbox.put_nowait(None))
        try:
            while True:
                query = await link.outbox.get()
                if listener.done():
                    listener.result()
                    return
                if link.hung_up:
                    return
                if query is not None:
                    yield pb.AttachResponse(query=to_wire(pb.Query, query))
                    continue
                link.desired_queued = False
                if fleet.unsaved is None:
                    sent = fleet.core.desired(node)
                elif sent:
                    sent = fleet.core.renewal(node, sent)
                if sent:
                    yield pb.AttachResponse(desired=to_wire(pb.Desired, sent))
        finally:
            listener.cancel()
            if not link.hung_up:
                fleet.links.hang_up(node)
                fleet.handle(NodeDisconnected(node, first.session))
                log.info("%s disconnected", node)

    async def DownloadSnapshot(self, request: pb.DownloadSnapshotRequest, context: Context) -> AsyncIterator[pb.Piece]:
        if (node := calling_node()) and request.digest not in self._needed_by(node):
            raise DeniedError(f"{node} has no job with that snapshot")
        for data in self._fleet.snapshots.read(request.digest, request.offset):
            yield pb.Piece(data=data)

    async def Answer(self, requests: AsyncIterator[pb.Piece], context: Context) -> pb.AnswerResponse:
        await self._fleet.links.deliver(calling_node(), _query_id(context), _pieces(requests))
        return pb.AnswerResponse()

    async def Converse(self, requests: AsyncIterator[pb.Piece], context: Context) -> AsyncIterator[visit_pb2.Input]:
        async for message in self._fleet.links.converse(calling_node(), _query_id(context), _pieces(requests)):
            yield to_wire(visit_pb2.Input, message)

    async def RenewCertificate(
        self, request: pb.RenewCertificateRequest, context: Context
    ) -> pb.RenewCertificateResponse:
        if self._enrolment is None:
            raise RefusedError("this fleet has no TLS")
        return pb.RenewCertificateResponse(certificate=self._enrolment.renew())

    def _needed_by(self, name: str) -> set[str | None]:
        core = self._fleet.core
        specs = [job.spec for job in core.nodes[name].jobs.values()] if name in core.nodes else []
        return {spec.code.snapshot for spec in (*specs, *core.prefetches.specs_for(name))}


def _query_id(context: Context) -> str:
    return str(dict(context.invocation_metadata() or ()).get("query-id", ""))


async def _pieces(requests: AsyncIterator[pb.Piece]) -> AsyncIterator[Piece]:
    with suppress(grpc.aio.UsageError):  # The call has ended under the asker, who reads these in a task of its own.
        async for piece in requests:
            yield from_wire(Piece, piece)


def _observed(message: pb.Observed, speaker: str | None, **known: object) -> Observed:
    try:
        observed = from_wire(Observed, message, **known)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"the node's state is incomplete: {error}") from None
    if speaker not in (None, observed.inventory.name):
        raise DeniedError(f"{speaker} cannot speak for {observed.inventory.name[:80]}", hint=f"--name {speaker}")
    name = observed.inventory.name
    reports = (replace(r, failure=replace(r.failure, node=name)) if r.failure else r for r in observed.reports)
    return replace(observed, reports=tuple(reports))
