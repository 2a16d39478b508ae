"""The supervisor's line to its agent: orders in, reports out. Nothing waits for the agent, which may be frozen."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from nodeagent.agent.supervisor.reactor import Lines, Reactor
from nodeagent.model import codec
from nodeagent.model.attempt import Order, Report


class Channel:
    def __init__(self, reactor: Reactor, listener_fd: int, report: Report, on_order: Callable[[Order], None]) -> None:
        self._reactor, self._on_order = reactor, on_order
        self._listener = socket.socket(fileno=listener_fd)
        self._agent: tuple[socket.socket, Lines] | None = None
        self._latest = report
        self._begun: Report | None = None  # The last that this agent has been sent, or is being sent.
        self._unsent = b""  # The rest of its line.
        reactor.watch(listener_fd, self._accept)

    @property
    def flushed(self) -> bool:
        return not self._unsent

    def send(self, report: Report) -> None:
        """An agent that falls behind misses all but the latest, which replaces the others anyway."""
        self._latest = report
        self._flush()

    def _flush(self) -> None:
        if self._agent is None:
            return
        connection, _ = self._agent
        self._reactor.unwatch(connection.fileno())
        try:
            while self._unsent or self._begun is not self._latest:
                if not self._unsent:
                    self._begun, self._unsent = self._latest, codec.dumps(self._latest).encode() + b"\n"
                self._unsent = self._unsent[connection.send(self._unsent) :]
        except BlockingIOError:
            self._reactor.watch(connection.fileno(), self._flush, writing=True)
        except OSError:
            self._hang_up()  # It gets the latest report when it connects again.

    def _accept(self) -> None:
        self._hang_up()
        with suppress(ConnectionError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            orders = Lines(
                self._reactor, os.dup(connection.fileno()), lambda line: self._on_order(codec.loads(Order, line))
            )
            self._agent = (connection, orders)
            self._flush()

    def _hang_up(self) -> None:
        if self._agent is not None:
            connection, orders = self._agent
            self._reactor.unwatch(connection.fileno())
            orders.close()
            connection.close()
            self._agent, self._begun, self._unsent = None, None, b""
