"""A TCP proxy on loopback, for a network that fails."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._flowing, self._refusing, self._sockets = threading.Event(), False, []
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def pause(self):
        """Nothing passes, and neither end is told."""
        self._flowing.clear()

    def cut(self):
        """Both ends are told at once, and new connections fail."""
        self._refusing = True
        while self._sockets:
            _hang_up(self._sockets.pop())

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self.cut()
        self._flowing.set()
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self._refusing:
                    near.close()
                    continue
                self._sockets += [near, far := socket.create_connection(self._target)]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
