"""A connection from each worker to the head, found through the PVC. When a pod dies, the other end learns of it."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

GREETING_TIME = 20


class Link:
    def __init__(self, stream: socket.socket) -> None:
        self.stream, self._lines = stream, stream.makefile("rb")
        stream.settimeout(GREETING_TIME)
        # A node that loses power closes nothing. This notices within 30 + 9 * 10 seconds.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPCNT: 9, socket.TCP_KEEPINTVL: 10}.items():
            stream.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: object) -> None:
        with suppress(OSError):  # The reader finds out.
            self.stream.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        """None once the other end is gone."""
        with suppress(OSError, ValueError):
            return json.loads(self._lines.readline(1 << 20))


def gather(file: Path, address: str, count: int) -> Iterator[tuple[int, Link]]:
    """Publishes the head's address, and yields the workers by rank as they call."""
    secret = os.urandom(16).hex()
    waiting = [[secret, rank] for rank in range(1, count + 1)]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=count + 1) as listener:
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps([address, listener.getsockname()[1], secret]))
        draft.replace(file)
        while waiting:
            link = Link(listener.accept()[0])
            if (greeting := link.receive()) in waiting:
                waiting.remove(greeting)
                link.send("welcome")
                link.stream.settimeout(None)
                yield greeting[1], link


def join(file: Path, rank: int) -> tuple[str, Link]:
    """The head's address, once it answers. A file from before a restart leads to nobody who knows its secret."""
    while True:
        with suppress(OSError, ValueError, TypeError):
            address, port, secret = json.loads(file.read_text())
            link = Link(socket.create_connection((address, port), timeout=5))
            link.send([secret, rank])
            if link.receive() == "welcome":
                link.stream.settimeout(None)
                return address, link
        time.sleep(0.2)
