"""The clocks that run against an attempt: its time limit, its lease, and its silence. None needs the agent."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

from nodeagent.agent.supervisor.reactor import NEVER, Reactor, now
from nodeagent.agent.supervisor.reporter import Reporter
from nodeagent.model.spec import JobSpec, WarningSignal
from nodeagent.model.units import format_duration

_EXIT_TIMED_OUT = 124  # As timeout(1)'s.
_LOOKS_PER_STALL = 4


class TimeLimit:
    def __init__(
        self, reactor: Reactor, reporter: Reporter, warning: WarningSignal | None, send: Callable[[int], None]
    ) -> None:
        self._reactor, self._reporter, self._warning, self._send = reactor, reporter, warning, send
        self._started_at = self._limit = NEVER
        self._warned_of = -NEVER  # The limit as it was at the last warning.

    def start(self) -> None:
        self._started_at = now()
        self._schedule()

    def set(self, limit: float | None) -> None:
        self._limit = limit or self._limit
        self._schedule()

    def _schedule(self) -> None:
        end = self._started_at + self._limit
        self._reactor.call_at(end, self._run_out)
        if self._warning:
            self._reactor.call_at(end - self._warning.before if self._limit > self._warned_of else NEVER, self._warn)

    def _warn(self) -> None:
        if self._warning and not self._reporter.stopping:
            self._warned_of = self._limit
            self._send(signal.Signals[f"SIG{self._warning.name}"])

    def _run_out(self) -> None:
        message = f"the time limit of {format_duration(self._limit)} ran out"
        self._reporter.fail("time_limit", message, exit_code=_EXIT_TIMED_OUT)


class Lease:
    """The coordinator starts a retry soon after the lease and one grace have passed, so by then all must be dead.

    Should this process be stuck at that time, on a dead file server for one, the kernel ends it with BACKSTOP, and the
    outer process does the killing.
    """

    BACKSTOP = signal.SIGALRM
    _BACKSTOP_DELAY = 1.0  # Well within the coordinator's margin.

    def __init__(self, reactor: Reactor, reporter: Reporter, spec: JobSpec) -> None:
        self.until = NEVER
        self._reactor, self._reporter, self._spec = reactor, reporter, spec
        self._ended = False

    @staticmethod
    def expiry(spec: JobSpec) -> tuple[str, str]:
        """The failure's code and message."""
        lease = f"the lease of {format_duration(spec.lease or 0)}"
        return "lease_expired", f"{lease} ran out with no word from the coordinator"

    def renew(self, until: float | None) -> None:
        if until is None or self._ended or until <= self.until < NEVER:
            return
        self.until = until
        self._reactor.call_at(until, self._expire)
        signal.signal(self.BACKSTOP, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, max(self.grace_end(until) - now(), 0) + self._BACKSTOP_DELAY)

    def grace_end(self, start: float) -> float:
        """When a grace period that begins at `start` must end."""
        return min(start, self.until) + self._spec.grace

    def end(self) -> None:
        """For when the killing begins."""
        self._ended = True
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _expire(self) -> None:
        self._reporter.fail(*self.expiry(self._spec))


class Silence:
    """Reports whether this node has gone for `stall` seconds with no output and no touch of the progress file."""

    def __init__(self, reactor: Reactor, reporter: Reporter, stall: float | None, progress_file: Path) -> None:
        self._reactor, self._reporter, self._file = reactor, reporter, progress_file
        self._stall = stall or NEVER
        self._active_at = self._looked_at = NEVER
        self._touched: float | None = None

    def start(self) -> None:
        self._active_at = self._looked_at = now()
        self._touched = self._last_touch()
        self._reactor.call_at(self._active_at + self._stall, self._look)

    def on_output(self) -> None:
        self._active_at = now()
        if self._reporter.report.quiet:
            self._look()

    def _look(self) -> None:
        if self._reporter.stopping:
            return
        if (touched := self._last_touch()) not in (None, self._touched):
            # The file's time is the wall clock's, which may have been set since. It changed after our last look.
            age = min(max(time.time() - (touched or 0), 0), now() - self._looked_at)
            self._touched, self._active_at = touched, max(self._active_at, now() - age)
        self._looked_at, quiet_at = now(), self._active_at + self._stall
        if (quiet := self._looked_at >= quiet_at) != self._reporter.report.quiet:
            self._reporter.update(quiet=quiet)
        self._reactor.call_at(now() + self._stall / _LOOKS_PER_STALL if quiet else quiet_at, self._look)

    def _last_touch(self) -> float | None:
        try:
            return self._file.stat().st_mtime
        except OSError:
            return None
