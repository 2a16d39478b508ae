"""One visitor's connection, as the fork that serves it sees it."""

import os
import select
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from nodeagent.agent import frames
from nodeagent.agent.supervisor import terminal
from nodeagent.model import codec
from nodeagent.model.node import Piece
from nodeagent.model.visit import OPENED, Input, VisitQuery

_CHUNK_BYTES = 128 * 1024
_LAST_READS = 256  # Enough to empty a terminal or a pipe, while a process that is left behind may write for ever.
_CTRL_D = b"\x04"


class LeftError(Exception):
    """The visitor has gone, or the agent."""


class Guest:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._unread = connection, bytearray()

    def query(self) -> VisitQuery:
        while b"\n" not in self._unread:
            self._receive()
        line, _, self._unread = self._unread.partition(b"\n")
        return codec.loads(VisitQuery, bytes(line))

    def send(self, piece: Piece) -> None:
        try:
            self._connection.sendall(frames.pack(piece))
        except OSError:
            raise LeftError from None

    def see_off(self, last: Piece) -> None:
        """Waits for the agent to hang up. Were we first, with input unread, it would lose the end of the answer."""
        self.send(last)
        while True:
            self._receive()
            self._unread.clear()

    def relay(
        self,
        sink: int,
        sources: Mapping[int, str],
        *,
        end_input: Callable[[], None] = lambda: None,
        interrupt: Callable[[], object] = lambda: None,
        until: int | None = None,
    ) -> None:
        """Copies input to `sink`, and `sources` to the visitor under their names.

        It returns once `until` is readable or, without that, once the last source has ended.
        """
        self.send(Piece(name=OPENED))
        for descriptor in (sink, *sources):
            os.set_blocking(descriptor, False)
        live, pending, ending, is_terminal = dict(sources), bytearray(), False, os.isatty(sink)
        while live or not sources or until is not None:
            ready = _wait([self._connection.fileno(), *live, *filter(None, [until])], sink if pending else None)
            for message in self._inputs() if self._connection.fileno() in ready else ():
                pending += message.data + (_CTRL_D if message.end and is_terminal else b"")
                ending |= message.end and not is_terminal
                if message.resize and is_terminal:
                    terminal.resize(sink, message.resize)
                if message.interrupt:
                    interrupt()
            if pending and (taken := _write(sink, pending)):
                del pending[:taken]
                self.send(Piece(offset=taken))
            if ending and not pending:
                ending = False
                end_input()
            for source in [each for each in live if each in ready or until in ready]:
                if not self._pass_on(source, live[source], _LAST_READS if until in ready else 1):
                    del live[source]
            if until in ready:
                return

    def _pass_on(self, source: int, name: str, reads: int) -> bool:
        """Says whether there may be more."""
        for _ in range(reads):
            try:
                data = os.read(source, _CHUNK_BYTES)
            except BlockingIOError:
                break
            except OSError:  # As a terminal ends, and a connection that is reset.
                return False
            if not data:
                return False
            self.send(Piece(data, name))
        return True

    def _inputs(self) -> list[Input]:
        self._receive()
        messages, unread, start = [], self._unread, frames.LENGTHS.size
        while len(unread) >= start:
            header, size = frames.LENGTHS.unpack_from(unread)
            if len(unread) < (end := start + header + size):
                break
            message = codec.loads(Input, bytes(unread[start : start + header]))
            messages.append(replace(message, data=bytes(unread[start + header : end])))
            del unread[:end]
        return messages

    def _receive(self) -> None:
        with suppress(OSError):
            if data := self._connection.recv(2 * _CHUNK_BYTES):
                self._unread += data
                return
        raise LeftError


def _wait(readable: list[int], writable: int | None) -> set[int]:
    events = dict.fromkeys(readable, select.POLLIN)
    if writable is not None:
        events[writable] = events.get(writable, 0) | select.POLLOUT
    poll = select.poll()
    for descriptor, wanted in events.items():
        poll.register(descriptor, wanted)
    return {descriptor for descriptor, _ in poll.poll()}


def _write(sink: int, data: bytearray) -> int:
    """How much is dealt with. What nobody will ever read is dropped."""
    try:
        return os.write(sink, data)
    except BlockingIOError:
        return 0
    except OSError:
        return len(data)
