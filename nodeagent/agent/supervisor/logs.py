"""A process's output, copied to disk byte for byte.

It goes through a pipe because `echo > /dev/stderr` reopens its target, and would empty a file.
"""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nodeagent.agent.supervisor import terminal
from nodeagent.agent.supervisor.log_files import CappedFile, stored_logs
from nodeagent.agent.supervisor.reactor import Reactor, now
from nodeagent.model.attempt import LogEnd
from nodeagent.model.spec import Terminal

_PIPE_BYTES = 1 << 20
_BATCH_SECONDS = 0.005
_TERMINAL_READS = 64  # A terminal gives 4 KiB at a time.
_TAIL_BYTES = 256 * 1024  # More than any secret, so that none is cut in two and missed by the redaction.
_END_BYTES = 4096
_ALL_ENDS_BYTES = 64 * 1024


class Log:
    def __init__(
        self, reactor: Reactor, path: Path, cap: int, on_output: Callable[[], None], screen: Terminal | None = None
    ) -> None:
        """With a `screen`, `writer` is a terminal, and what is written to `keyboard` is typed at it."""
        self._path, self._file, self._on_output = path, CappedFile(path, cap), on_output
        # We keep `writer` open too, so the pipe never reads as ended: a process's exit is known from its exit.
        self._reader, self.writer = terminal.open_pair(screen) if screen else os.pipe()
        self.keyboard = self._reader if screen else None
        os.set_blocking(self._reader, False)
        self._reactor, self._roomy = reactor, False
        self._second, self._bytes_this_second = 0, 0
        self._listen()

    def drain(self) -> int:
        """Says how many bytes there were."""
        count = 0
        with suppress(BlockingIOError):
            for _ in range(1 if self.keyboard is None else _TERMINAL_READS):
                self.write(data := os.read(self._reader, _PIPE_BYTES))
                count += len(data)
        return count

    def _listen(self) -> None:
        self._reactor.watch(self._reader, self._on_readable)

    def _on_readable(self) -> None:
        """A loud log is read in batches, or its writer would pay for waking us at every write."""
        count = self.drain()
        if not self._roomy:
            self._make_room_if_loud(count)
        elif count < _PIPE_BYTES // 2:
            self._reactor.unwatch(self._reader)
            self._reactor.call_at(now() + _BATCH_SECONDS, self._listen)

    def _make_room_if_loud(self, count: int) -> None:
        """Only then, since a user's pipe memory is limited."""
        if self._second != (second := int(now())):
            self._second, self._bytes_this_second = second, 0
        self._bytes_this_second += count
        if self._bytes_this_second >= _PIPE_BYTES and self.keyboard is None:
            with suppress(OSError):
                fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
                self._roomy = True

    def write(self, data: bytes) -> None:
        with suppress(OSError):  # A full disk costs log lines, not the run.
            self._file.write(data)
        self._on_output()

    def tail(self) -> str:
        self.drain()
        with suppress(OSError, KeyError):
            _, data = stored_logs(self._path.parent)[self._path.stem].end(_TAIL_BYTES)
            return data.decode(errors="surrogateescape")
        return ""


def log_ends(folder: Path) -> tuple[LogEnd, ...]:
    ends = []
    with suppress(OSError):
        logs = {name: log for name, log in sorted(stored_logs(folder).items()) if log.size()}
        for name, log in logs.items():
            offset, data = log.end(min(_END_BYTES, _ALL_ENDS_BYTES // len(logs)))
            ends.append(LogEnd(name, offset, data.decode(errors="surrogateescape")))
    return tuple(ends)


def last_lines(text: str, count: int = 20) -> str:
    """As a terminal would show them: of a progress bar's many states, only the last."""
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-count:]]
    return "\n".join(line if len(line) <= 1000 else "..." + line[-1000:] for line in lines)
