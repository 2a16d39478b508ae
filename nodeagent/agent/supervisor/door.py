"""Lets visitors into a running attempt. Each is served by a fork, which ends with the attempt like all else in it."""

import encodings.idna  # noqa: F401  # `socket` would import it on first use, perhaps after an upgrade has removed it.
import os
import signal
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from nodeagent.agent.assignment import Assignment
from nodeagent.agent.supervisor import family, ports, signals, terminal
from nodeagent.agent.supervisor.guest import Guest, LeftError
from nodeagent.agent.supervisor.reactor import Reactor
from nodeagent.agent.supervisor.workers import Workers, cannot_run
from nodeagent.errors import NodeagentError, NotFoundError
from nodeagent.model import visit
from nodeagent.model.node import Piece
from nodeagent.model.visit import STDERR, STDOUT, VisitQuery

MAX_GUESTS = 128


@dataclass(frozen=True)
class Setting:
    """What a worker was started with."""

    env: Mapping[str, str] = field(repr=False)
    cpus: Collection[int]


class Door:
    def __init__(self, assignment: Assignment, reactor: Reactor, workers: Workers, listener_fd: int) -> None:
        self.settings: dict[int | None, Setting] = {}  # By a visit's `rank`.
        self._assignment, self._reactor, self._workers = assignment, reactor, workers
        self._listener = socket.socket(fileno=listener_fd)
        self._listener.setblocking(False)
        self._supervisor, self._guests = os.getpid(), 0

    def open(self) -> None:
        self._reactor.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as connection:
            self._reactor.fork(partial(self._serve, Guest(connection)), self._on_left)
            self._guests += 1

    def _on_left(self, status: int) -> None:
        self._guests -= 1

    def _serve(self, guest: Guest) -> None:
        with suppress(LeftError):
            try:
                self._answer(guest, guest.query())
            except (NodeagentError, OSError) as error:
                guest.see_off(Piece(error=str(error), absent=isinstance(error, NotFoundError)))
            else:
                guest.see_off(Piece())

    def _answer(self, guest: Guest, query: VisitQuery) -> None:
        if self._guests >= MAX_GUESTS:
            raise NodeagentError(f"the job already has {MAX_GUESTS} commands and connections open")
        if query.purpose == visit.EXEC:
            guest.send(Piece(exit_code=self._exec(guest, query)))
        elif query.purpose == visit.KEYBOARD and self._workers.keyboard is not None:
            guest.relay(self._workers.keyboard, {})
        elif query.purpose == visit.FORWARD:
            stream = ports.connect(family.walk(family.children(self._supervisor)), query.port)
            guest.relay(stream.fileno(), {stream.fileno(): STDOUT}, end_input=partial(_half_close, stream))
            stream.close()
        elif query.purpose == visit.STACKS:
            for stack in self._workers.survey():
                guest.send(Piece(stack=stack))
        else:
            raise NodeagentError(f"the attempt's supervisor cannot serve {query.purpose!r}")

    def _exec(self, guest: Guest, query: VisitQuery) -> int:
        setting = self.settings[query.rank]
        if query.terminal:
            sink, stdin = terminal.open_pair(query.terminal)
            stdout, stderr, sources = stdin, stdin, {sink: STDOUT}
        else:
            (stdin, sink), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            sources = {output: STDOUT, errors: STDERR}
        env, folder = {**setting.env, **terminal.variables(query.terminal)}, self._assignment.workdir
        try:
            pid = self._reactor.spawn(
                query.command, env, folder, stdout, lambda status: None, setting.cpus, stdin=stdin, errors=stderr
            )
        except OSError as error:
            exit_code, why = cannot_run(query.command, error)
            guest.send(Piece(name=visit.OPENED))
            guest.send(Piece(os.fsencode(f"error: {why}\r\n" if query.terminal else f"error: {why}\n"), STDERR))
            return exit_code
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)
        send = partial(signals.signal_group, pid)
        try:
            guest.relay(
                sink,
                sources,
                end_input=partial(_end_pipe, sink),
                interrupt=partial(send, signal.SIGINT),
                until=os.pidfd_open(pid),
            )
        except LeftError:
            send(signal.SIGHUP)
            raise
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 128 - status if status < 0 else status


def _half_close(stream: socket.socket) -> None:
    with suppress(OSError):
        stream.shutdown(socket.SHUT_WR)


def _end_pipe(descriptor: int) -> None:
    """Keeps the number taken, for a visitor who sends more after the end."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
