"""What a supervisor has seen: told to the agent as it changes, and written down where it must not be lost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nodeagent.agent.assignment import RESULT_FILE, Assignment
from nodeagent.agent.supervisor.channel import Channel
from nodeagent.agent.supervisor.confinement import explained
from nodeagent.agent.supervisor.logs import last_lines, log_ends
from nodeagent.agent.supervisor.reactor import NEVER, Reactor, now
from nodeagent.model import codec
from nodeagent.model.attempt import Order, Phase, Report
from nodeagent.model.status import Failure
from nodeagent.statedir import sync, sync_in_background, write_atomically
from nodeagent.venvs.settings import redact

_LOG_END_DELAY = 0.25  # Last words come in several writes.
_RESULT_PATIENCE = 2.0


class Reporter:
    def __init__(
        self,
        assignment: Assignment,
        reactor: Reactor,
        listener_fd: int,
        report: Report,
        on_order: Callable[[Order], None],
    ) -> None:
        self.report = report
        self.stopping = False  # The attempt has failed or been told to stop, or its workers have all exited.
        self._assignment, self._reactor = assignment, reactor
        self._channel = Channel(reactor, listener_fd, report, on_order)
        self._file = assignment.record / RESULT_FILE
        self._ends_due = False
        self._ends_sent_at = -NEVER

    def note(self, **changes: Any) -> None:
        """A change that can wait for the next report."""
        self.report = replace(self.report, **changes)

    def update(self, **changes: Any) -> None:
        if self.report.phase is not Phase.ENDED:
            self.note(**changes)
            self._channel.send(self.report)

    def record(self, **changes: Any) -> None:
        """An update that outlasts this process, and a power cut."""
        if self.report.phase is not Phase.ENDED:
            self._write(replace(self.report, resolution=None, log_ends=(), **changes))
            self.update(**changes)
            sync_in_background(self._file, self._file.parent)

    def fail(self, code: str, message: str, output: str = "", **details: Any) -> None:
        """Only the first failure counts, and what we stop ourselves has not failed."""
        if not self.stopping:
            self.stopping = True
            launch, node = self._assignment.launch, self._assignment.node.name
            secrets = {**launch.secrets, "": launch.ray_token}
            lines = last_lines(redact(output, {}, secrets))
            failure = Failure(node, redact(message, {}, secrets), code, last_lines=lines, **details)
            self.record(failure=explained(failure, self._assignment))

    def on_output(self) -> None:
        if not self._ends_due:
            self._ends_due = True
            interval = 1 + self._assignment.launch.node_count / 50  # No job sends over 50 a second, however large.
            self._reactor.call_at(max(now() + _LOG_END_DELAY, self._ends_sent_at + interval), self._send_log_ends)

    def finish(self, **changes: Any) -> None:
        ends = log_ends(self._assignment.workspace.logs)
        self.note(phase=Phase.ENDED, progress=None, resolution=None, log_ends=ends, **changes)
        self._write(self.report)
        self._channel.send(self.report)
        self._reactor.run_until(lambda: self._channel.flushed, now() + _RESULT_PATIENCE)
        sync(self._file, self._file.parent)

    def _send_log_ends(self) -> None:
        self._ends_due = False
        if (ends := log_ends(self._assignment.workspace.logs)) != self.report.log_ends:
            self._ends_sent_at = now()
            self.update(log_ends=ends)

    def _write(self, report: Report) -> None:
        with suppress(OSError):  # On a full disk, an agent that is connected still hears it.
            write_atomically(self._file, codec.dumps(report))
