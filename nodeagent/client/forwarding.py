"""A local port that leads to a port of a job."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from nodeagent.errors import NodeagentError, RefusedError

_log = logging.getLogger(__name__)


class PortForward:
    """Listens on loopback. Each connection gets a stream of its own, so a broken one costs only that connection."""

    def __init__(self, port: int, connect: Callable[[], socket.socket]) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise RefusedError(f"cannot listen on port {port}: {error.strerror}", "port=0 takes a free one") from None
        self.port: int = self._listener.getsockname()[1]
        self._connect = connect
        self._open = {self._listener}
        self._closed = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def wait(self) -> None:
        """Until another thread closes it."""
        self._closed.wait()

    def close(self) -> None:
        self._closed.set()
        for each in self._open.copy():
            _shut(each, socket.SHUT_RDWR)  # Closing alone would not wake the thread that reads it.
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                near, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)  # Out of descriptors, or the caller has given up already.
            else:
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near:
            try:
                far = self._connect()
            except (NodeagentError, OSError) as error:
                _log.warning("port %d dropped a connection: %s", self.port, error)
                return
            with far:
                self._open.update((near, far))
                if not self._closed.is_set():
                    outward = threading.Thread(target=_copy, args=[near, far], daemon=True)
                    outward.start()
                    _copy(far, near)
                    outward.join()
                self._open.difference_update((near, far))


def _copy(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    except OSError:
        _shut(sink, socket.SHUT_RDWR)
    else:
        _shut(sink, socket.SHUT_WR)  # An answer may still be on its way back.


def _shut(stream: socket.socket, how: int) -> None:
    with suppress(OSError):
        stream.shutdown(how)
