"""What the coordinator and the agent share as processes: logging, signals, and whoever started them."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

READY_STATUS = "ready"  # What `systemctl status` shows once the daemon has been of use.


class Lifetime:
    """Says when a daemon should end.

    `ready_fd` is written to and closed once the daemon is of use. `lifeline_fd` is a pipe whose other end an embedded
    run holds: it closes however that process dies, and the daemon must then take its jobs down with it.
    """

    def __init__(self, ready_fd: int | None, lifeline_fd: int | None) -> None:
        _start_logging()
        self._systemd = _Systemd()
        self.embedded = lifeline_fd is not None
        self._ready_fd = ready_fd
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: BaseException | None = None
        self._over = asyncio.Event()
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._over.set)
        if lifeline_fd is not None:
            loop.add_reader(lifeline_fd, self._cut, lifeline_fd)

    def ready(self) -> None:
        """The coordinator serves, or the agent has reached it."""
        self._systemd.notify(f"STATUS={READY_STATUS}")
        if self._ready_fd is not None:
            with suppress(BrokenPipeError), open(self._ready_fd, "wb", buffering=0) as pipe:  # Nobody waits any more.
                pipe.write(b"ready\n")
            self._ready_fd = None

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` in the background. If it raises, the daemon ends, rather than limp on without it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def end_work(self) -> None:
        """Cancels all that was spawned, and waits for it."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def crash(self, error: BaseException) -> None:
        self._crash = self._crash or error
        self._over.set()

    async def wait(self) -> None:
        """From here on systemd counts the daemon as started: a host must boot while its coordinator is away."""
        self._systemd.notify("READY=1")
        self._systemd.feed_watchdog()
        await self._over.wait()
        self._systemd.notify("STOPPING=1")
        if self._crash:
            raise self._crash

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.crash(error)

    def _cut(self, lifeline_fd: int) -> None:
        asyncio.get_running_loop().remove_reader(lifeline_fd)
        os.close(lifeline_fd)
        self._over.set()


class _Systemd:
    """The protocol of sd_notify(3). It does nothing where systemd did not start this process."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks for the daemon.
        address, period, pid = (os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(period) / 1e6 if period.isdecimal() and pid in ("", str(os.getpid())) else 0.0

    def notify(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.settimeout(1)
                line.sendto(message.encode(), self._address)

    def feed_watchdog(self) -> None:
        """From the event loop, so that a daemon whose loop is stuck is restarted."""
        if self._watchdog:
            self.notify("WATCHDOG=1")
            asyncio.get_running_loop().call_later(self._watchdog / 3, self.feed_watchdog)


class _JournalFormatter(logging.Formatter):
    """The journal adds the time, and takes each line's priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.DEBUG: 7}.get(record.levelno, 6)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _start_logging() -> None:
    handler, stream = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
