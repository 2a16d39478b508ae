"""The user's end of a conversation with a running job."""

import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

import grpc

from nodeagent.client.connection import Connection
from nodeagent.errors import NodeagentError
from nodeagent.model.visit import Input
from nodeagent.wire.channel import CHUNK_BYTES
from nodeagent.wire.convert import to_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import visit_pb2

_UNSENT_CHUNKS = 4


class Visit:
    """It has a connection of its own, so it outlives the client that opened it. Iterate it for the output."""

    def __init__(self, like: Connection, opening: pb.ExecRequest | pb.ForwardRequest) -> None:
        """Returns once the job has answered."""
        self._opening, self._connection = opening, like.another()
        self._room, self._closed = threading.Semaphore(_UNSENT_CHUNKS), False
        self._outbox: queue.SimpleQueue[Input | None] = queue.SimpleQueue()
        try:
            self._call = self._connection.converse(type(opening).__name__.removesuffix("Request"), self._requests)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[pb.Output]:
        try:
            yield from self._call
        except grpc.RpcError as error:
            raise self._connection.explain(error) from None

    def tell(self, message: Input) -> None:
        """For what has no data. It never waits, so a signal handler may call it."""
        self._outbox.put(message)

    def write(self, data: bytes) -> None:
        """Waits while the job is not reading. What is written after the end is dropped."""
        for start in range(0, len(data), CHUNK_BYTES):
            self._room.acquire()
            if self._closed:
                self._room.release()
                return
            self._outbox.put(Input(data[start : start + CHUNK_BYTES]))

    def feed(self, read: Callable[[], bytes]) -> None:
        """Sends what `read` gives, in the background, and then the end of input."""

        def copy() -> None:
            with suppress(OSError):
                while not self._closed and (data := read()):
                    self.write(data)
            self.tell(Input(end=True))

        threading.Thread(target=copy, daemon=True).start()

    def as_socket(self) -> socket.socket:
        """From now on, the visit lasts as long as the socket that this returns."""
        theirs, ours = socket.socketpair()

        def copy() -> None:
            with self, ours:
                with suppress(OSError, NodeagentError):
                    for output in self:
                        ours.sendall(output.data)
                with suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the thread that reads it.

        self.feed(lambda: ours.recv(CHUNK_BYTES))
        threading.Thread(target=copy, daemon=True).start()
        return theirs

    def close(self) -> None:
        self._closed = True
        self._room.release()
        self._connection.close()
        self._outbox.put(None)

    def _requests(self) -> Iterator[Any]:
        """For one try at opening. Those of an earlier try end."""
        self._outbox.put(None)
        outbox = self._outbox = queue.SimpleQueue()

        def requests() -> Iterator[Any]:
            yield self._opening
            while (message := outbox.get()) is not None:
                yield type(self._opening)(input=to_wire(visit_pb2.Input, message))
                if message.data:
                    self._room.release()

        return requests()
