"""Connects to a port that one of an attempt's own processes listens on, and to no other."""

import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from nodeagent.agent.supervisor.family import Process
from nodeagent.errors import NodeagentError, NotFoundError
from nodeagent.model.units import listed

_LISTENING = "0A"
_CONNECT_PATIENCE = 10.0


@dataclass(frozen=True)
class _Listener:
    address: str
    port: int
    link: str  # What a descriptor of it reads as in /proc.


def connect(processes: Iterable[Process], port: int) -> socket.socket:
    held = set(_descriptors(processes))
    everyones = list(_listeners())
    own = [each for each in everyones if each.link in held]
    shared = any(each.port == port and each.link not in held for each in everyones)
    trouble: OSError | None = None
    for listener in (each for each in own if each.port == port):
        for address in _ways_to(listener, shared):
            try:
                stream = socket.create_connection((address, port), _CONNECT_PATIENCE)
            except OSError as error:
                trouble = error
                continue
            if listener in _listeners():  # Or the port may have changed hands in between.
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return stream
            stream.close()
    if trouble:
        raise NodeagentError(f"port {port} of the job takes no connection: {trouble.strerror or trouble}")
    others = [str(number) for number in sorted({each.port for each in own} - {port})]
    instead = f"; they listen on {listed(others, 8)}" if others else ""
    raise NotFoundError(f"none of the job's processes listens on port {port}{instead}")


def _ways_to(listener: _Listener, shared: bool) -> list[str]:
    """A listener on :: may not take IPv4, and then another program's can have the same port."""
    if listener.address == "::":
        return ["::1"] if shared else ["::1", "127.0.0.1"]
    return ["127.0.0.1" if listener.address == "0.0.0.0" else listener.address]


def _descriptors(processes: Iterable[Process]) -> Iterator[str]:
    for process in processes:
        with suppress(OSError):
            yield from (process.link(f"fd/{number}") for number in os.listdir(f"/proc/{process.pid}/fd"))


def _listeners() -> Iterator[_Listener]:
    for family, name in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with suppress(FileNotFoundError), open(f"/proc/self/net/{name}") as table:
            for row in map(str.split, table):
                if row[3] == _LISTENING:
                    address, _, port = row[1].partition(":")
                    words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]  # In the host's order.
                    packed = struct.pack(f"={len(words)}I", *words)
                    yield _Listener(socket.inet_ntop(family, packed), int(port, 16), f"socket:[{row[9]}]")
