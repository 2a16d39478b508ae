"""A pod's log and ports, through the API on the cluster's own host."""

import logging
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote, urlencode

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from nodeagent.backends.dgx.api import PassingError, T
from nodeagent.backends.dgx.bodies import DISTRIBUTED, WORKSPACES
from nodeagent.backends.dgx.project import Project
from nodeagent.errors import NotFoundError

_TYPES = {DISTRIBUTED: "distributed/pytorch", WORKSPACES: "workspace/runai"}
_MESSAGE_SIZE = 16 * 1024  # The server reads no more than 32 KiB of one.
_IDLE_TIME = 60
# At debug level the library logs its requests' headers, and so the token.
_SILENT = logging.Logger("websockets", level=logging.CRITICAL + 1)


class PodApi:
    def __init__(self, project: Project, kind: str, workload: str, pod: str | None = None) -> None:
        self._project, self._api, self._workload = project, project.api, workload
        project_name = quote(project.settings.project_name, safe="")
        self._url = f"{project.cluster_url}/cluster-api/api/v1/{project_name}/workloads/{_TYPES[kind]}/{workload}"
        self._pod = {"pod": pod} if pod else {}

    def log(self, **query: Any) -> bytes:
        return self._retrying(
            lambda: self._api.once("GET", f"{self._url}/logs/download", params=self._pod | query)
        ).content

    def follow(self, **query: Any) -> Iterator[bytes]:
        """The log until the stream ends, for any reason: the pod's end, an expired token, or a quiet minute."""
        with ExitStack() as stack, suppress(ConnectionClosed, TimeoutError):
            stream = self._retrying(lambda: self._open(stack, "logs", follow="true", **query))
            while True:
                yield stream.recv(_IDLE_TIME, decode=False)

    def connect(self, port: int) -> socket.socket:
        """One WebSocket carries one TCP connection, as plain binary messages."""
        stack = ExitStack()
        stream = self._retrying(lambda: self._open(stack, "port-forward", port=port))
        theirs, ours = socket.socketpair()
        threading.Thread(target=_carry, args=[stack, stream, ours], daemon=True).start()
        return theirs

    def _retrying(self, call: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return call()
            except PassingError:
                if self._project.named(self._workload) is None:  # This API answers that with 500, and not with 404.
                    raise NotFoundError(f"the workload {self._workload} is gone") from None
                raise

        return self._api.retrying(attempt)

    def _open(self, stack: ExitStack, route: str, **query: Any) -> ClientConnection:
        url = f"ws{self._url.removeprefix('http')}/{route}?{urlencode(self._pod | query)}"

        def handshake(headers: dict[str, str]) -> ClientConnection:
            try:
                opening = connect(
                    url,
                    ssl=self._api.tls if url.startswith("wss") else None,
                    additional_headers=headers,
                    open_timeout=self._project.settings.request_timeout,
                    ping_interval=None,  # The server pings, and reads nothing on a log's stream.
                    close_timeout=1,
                    max_size=None,
                    logger=_SILENT,
                )
                return stack.enter_context(opening)
            except InvalidStatus as error:
                reply = error.response
                body = bytes(reply.body or b"").decode(errors="replace")
                raise self._api.error(
                    f"GET {route}", reply.status_code, body, reply.headers.get("Retry-After")
                ) from None
            except (OSError, WebSocketException) as error:
                raise self._api.unreachable(self._project.cluster_url, error) from None

        return self._api.authorized(handshake)


def _carry(stack: ExitStack, stream: ClientConnection, local: socket.socket) -> None:
    outward = threading.Thread(target=_send, args=[local, stream], daemon=True)
    with stack, local:
        outward.start()
        with suppress(OSError, ConnectionClosed):
            for message in stream:
                if isinstance(message, bytes):  # Text is the server's own talk.
                    local.sendall(message)
        with suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)
        outward.join()


def _send(local: socket.socket, stream: ClientConnection) -> None:
    with suppress(OSError, ConnectionClosed):
        while data := local.recv(_MESSAGE_SIZE):
            stream.send(data)
        # A WebSocket cannot be closed by half. A caller who has only finished sending may still await the answer.
        hang_up = select.poll()
        hang_up.register(local, select.POLLHUP)
        hang_up.poll(_IDLE_TIME * 1000)
    stream.close()
