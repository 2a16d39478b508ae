"""The agent's connections to the coordinator. The agent dials them all."""

import asyncio
import hashlib
import logging
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

import grpc

from nodeagent.errors import NodeagentError, UnavailableError
from nodeagent.model.node import Desired, Observed, Piece, Query
from nodeagent.model.visit import Input
from nodeagent.wire.channel import Target, bearer, from_status
from nodeagent.wire.convert import from_wire, to_wire
from nodeagent.wire.v1 import control_pb2 as pb
from nodeagent.wire.v1.control_pb2_grpc import ControlStub

if TYPE_CHECKING:
    from nodeagent.wire.v1.control_pb2_grpc import ControlAsyncStub

log = logging.getLogger(__name__)

Metadata = tuple[tuple[str, str], ...]
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


class Uplink:
    def __init__(self, locate: Callable[[], Target]) -> None:
        """`locate` may raise UnavailableError. It is asked at each dial."""
        self._locate = locate
        self._changed = asyncio.Event()

    def send_observed(self) -> None:
        self._changed.set()

    async def messages(
        self, observed: Callable[[], Observed], heartbeat: Callable[[], float | None]
    ) -> AsyncIterator[Desired | Query]:
        """One connection's orders and queries. Ends by raising RefusedError, or UnavailableError."""
        async with self._dial() as (stub, metadata):
            call = stub.Attach(metadata=metadata)

            async def report() -> None:
                while True:
                    self._changed.clear()
                    await call.write(to_wire(pb.Observed, observed()))
                    with suppress(TimeoutError):
                        async with asyncio.timeout(heartbeat()):
                            await self._changed.wait()

            reporter = asyncio.create_task(report())
            reporter.add_done_callback(lambda task: task.cancelled() or task.exception())  # The reader sees it too.
            try:
                async for message in call:
                    is_query = message.HasField("query")
                    yield from_wire(Query, message.query) if is_query else from_wire(Desired, message.desired)
            finally:
                reporter.cancel()
        raise UnavailableError("the coordinator closed the connection")

    async def download(self, digest: str, file: IO[bytes]) -> None:
        """Carries on from where it was for as long as the coordinator is merely away."""
        received, backoff = hashlib.sha256(), Backoff()
        while True:
            try:
                async with self._dial() as (stub, metadata):
                    request = pb.DownloadSnapshotRequest(digest=digest, offset=file.tell())
                    async for piece in stub.DownloadSnapshot(request, metadata=metadata):
                        received.update(piece.data)
                        file.write(piece.data)
                break
            except UnavailableError:
                await backoff.wait()
        if received.hexdigest() != digest:
            raise NodeagentError("the snapshot arrived damaged")
        file.flush()

    async def answer(
        self, query_id: str, pieces: AsyncIterator[Piece], on_input: Callable[[Input], None] | None = None
    ) -> None:
        """Returns once all is sent, or nobody listens any more. `on_input` is for a visit."""
        try:
            async with self._dial() as (stub, metadata):
                call: Any = (stub.Converse if on_input else stub.Answer)(metadata=(*metadata, ("query-id", query_id)))

                async def send() -> None:
                    async for piece in pieces:
                        await call.write(to_wire(pb.Piece, piece))
                    await call.done_writing()

                sender = asyncio.create_task(send())
                try:
                    if on_input is None:
                        await call
                    else:
                        async for message in call:
                            on_input(from_wire(Input, message))
                finally:
                    sender.cancel()
                    await asyncio.gather(sender, return_exceptions=True)
        except NodeagentError as error:
            log.info("an answer was cut short: %s", error.message)

    async def renew_certificate(self) -> str:
        async with self._dial() as (stub, metadata):
            call = stub.RenewCertificate(
                pb.RenewCertificateRequest(), metadata=metadata, timeout=60, wait_for_ready=True
            )
            return (await call).certificate

    @asynccontextmanager
    async def _dial(self) -> AsyncIterator[tuple["ControlAsyncStub", Metadata]]:
        target = self._locate()
        async with target.channel(grpc.aio) as channel:
            try:
                yield ControlStub(channel), bearer(target.token) if target.token else ()
            except grpc.aio.AioRpcError as error:
                if error.code() in _TRANSIENT:
                    tls = " with this node's certificate" if "handshake" in (error.details() or "").lower() else ""
                    raise UnavailableError(f"the coordinator at {target.address} cannot be reached{tls}") from None
                raise from_status(error.code(), error.details() or "") from None
            finally:
                # gRPC swallows a cancellation that meets a call just as it fails, and our callers would dial again.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError


class Backoff:
    """Jittered, so that a thousand agents do not all dial a restarted coordinator in the same instant."""

    def __init__(self) -> None:
        self._delay = 0.02

    async def wait(self) -> None:
        await asyncio.sleep(self._delay * random.uniform(0.5, 1))
        self._delay = min(self._delay * 1.3, 2.0)
