"""Just enough HTTP for Prometheus, as aiohttp would weigh on every node: one request for each connection."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from nodeagent.errors import RefusedError
from nodeagent.metrics import CONTENT_TYPE
from nodeagent.model.net import join_address

_PATIENCE = 10.0  # Seconds for a whole exchange: Prometheus's own default.
_MAX_CALLERS = 32  # They need no token, and must not use up the descriptors that jobs need.
_MAX_REQUEST_BYTES = 16 << 10


class MetricsServer:
    def __init__(self, address: str) -> None:
        """Takes the port. Callers wait until `start`."""
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host.strip("[]"), int(port)), family=family)
        except OSError:
            hint = "stop what uses that port, or choose another"
            raise RefusedError(f"cannot listen on {address}", hint) from None
        self.address = join_address(*self._socket.getsockname()[:2])
        self._server: asyncio.Server | None = None
        self._callers: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}  # Oldest first.

    async def start(self, scrape: Callable[[], bytes], tls: ssl.SSLContext | None) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._callers) >= _MAX_CALLERS:  # The oldest goes, so that silent ones cannot keep Prometheus out.
                self._hang_up(next(iter(self._callers)))
            self._callers[writer] = asyncio.create_task(self._attend(reader, writer, scrape))

        self._server = await asyncio.start_server(
            accept,
            sock=self._socket,
            limit=_MAX_REQUEST_BYTES,
            ssl=tls,
            ssl_handshake_timeout=_PATIENCE if tls else None,
        )

    def close(self) -> None:
        (self._server or self._socket).close()
        for writer in list(self._callers):
            self._hang_up(writer)

    async def _attend(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, scrape: Callable[[], bytes]
    ) -> None:
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):  # OSError: timeouts too.
                async with asyncio.timeout(_PATIENCE):
                    writer.write(_answer(await reader.readuntil(b"\r\n\r\n"), scrape))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._hang_up(writer)

    def _hang_up(self, writer: asyncio.StreamWriter) -> None:
        self._callers.pop(writer, None)
        writer.transport.abort()


def _answer(request: bytes, scrape: Callable[[], bytes]) -> bytes:
    match request.partition(b"\r\n")[0].split():
        case [b"GET" | b"HEAD" as method, target, _] if target.partition(b"?")[0] == b"/metrics":
            status, body = HTTPStatus.OK, scrape()
        case [method, _, _]:
            status, body = HTTPStatus.NOT_FOUND, b"an agent serves only GET /metrics\n"
        case _:
            method, status, body = b"", HTTPStatus.BAD_REQUEST, b"that is not an HTTP request\n"
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"Content-Type: {CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == b"HEAD" else body)
