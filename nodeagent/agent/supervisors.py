"""The agent's side of its supervisors: it starts them, talks to them, and finds them again after a restart."""

import asyncio
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import psutil

from nodeagent.agent import pipes
from nodeagent.agent.assignment import BEGUN_FILE, KILLED, OWNER_VARIABLE, RESULT_FILE, Assignment, NodeSettings
from nodeagent.agent.children import Children
from nodeagent.agent.supervisor.family import describe_survivors
from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.model.attempt import Order, Phase, Report
from nodeagent.statedir import sync_in_background, write_atomically

FORMAT = 1  # Of an attempt's folder, and of the lines on its socket.
_RECORD_FILE = "record.json"
_MAX_REPORT_BYTES = 32 << 20
_SEARCH_PATIENCE = 10.0


@dataclass(frozen=True)
class _Record:
    format: int
    gpu_uuids: tuple[str, ...] = ()
    job_id: str = ""
    boot_id: str | None = None  # None from an earlier release, whose supervisors wrote no BEGUN_FILE either.


class Supervisors:
    def __init__(self, node: NodeSettings, children: Children) -> None:
        self._children = children
        self._records = node.records
        self._records.mkdir(exist_ok=True)
        self._orders: dict[str, Order] = {}  # The latest for each, to repeat on a new connection.
        self._writers: dict[str, asyncio.StreamWriter] = {}
        self._inherited: dict[str, _Record] = {}  # Those that an earlier agent started.

    def left_behind(self) -> Iterator[Report]:
        """The attempts that an earlier agent had, as far as is known before their supervisors speak."""
        for folder in self._records.iterdir():
            try:
                record = codec.loads(_Record, (folder / _RECORD_FILE).read_text())
            except FileNotFoundError:  # The agent died before it started a supervisor, or while forgetting one.
                shutil.rmtree(folder)
                continue
            except ValueError:  # Cut short by a power failure, which ended the supervisor too.
                record = _Record(FORMAT)
            if record.format > FORMAT:
                raise RefusedError(f"{folder} was written by a later release", hint="upgrade nodeagent")
            self._inherited[folder.name] = record
            yield Report(folder.name, gpu_uuids=record.gpu_uuids, job_id=record.job_id)

    async def start(self, assignment: Assignment, snapshot: IO[bytes] | None) -> None:
        folder = self._records / assignment.attempt_id
        record = _Record(FORMAT, tuple(assignment.launch.gpus), assignment.launch.job_id, _boot_id())
        stdin_fd, stdin = await pipes.to_child()
        try:
            folder.mkdir()
            with socket.socket(socket.AF_UNIX) as listener, _socket_in(folder) as address:
                listener.bind(address)
                listener.listen()
                write_atomically(folder / _RECORD_FILE, codec.dumps(record))
                self._children.start(
                    "supervisor", [stdin_fd, *(each.fileno() for each in (listener, snapshot) if each)]
                )
            stdin.write(codec.dumps(assignment).encode())
            sync_in_background(folder / _RECORD_FILE, folder, self._records)
        finally:
            os.close(stdin_fd)
            stdin.close()

    def forward(self, order: Order) -> None:
        self._orders[order.attempt_id] = order
        if writer := self._writers.get(order.attempt_id):
            writer.write(codec.dumps(order).encode() + b"\n")

    async def reports(self, attempt_id: str) -> AsyncIterator[Report]:
        """Until the attempt has ended, or its supervisor is gone without a result.

        Both of a supervisor's processes hold its listening socket. If the inner one dies, our next connection reaches
        the outer one, which ends the attempt.
        """
        folder, report = self._records / attempt_id, Report(attempt_id)
        while connection := await self._connect(folder):
            reader, self._writers[attempt_id] = connection
            if order := self._orders.get(attempt_id):
                self.forward(order)
            try:
                while (line := await reader.readline()).endswith(b"\n"):
                    yield (report := codec.loads(Report, line))
                    if report.phase is Phase.ENDED:
                        return
            except ConnectionError:
                continue
            finally:
                self._writers.pop(attempt_id).close()
        if last_words := self._last_words(attempt_id):
            yield replace(last_words, log_ends=last_words.log_ends or report.log_ends)

    def why_lost(self, attempt_id: str) -> tuple[str, str]:
        """The code and the message for an attempt whose supervisor is gone without a result."""
        if (record := self._inherited.get(attempt_id)) and self._is_from_earlier_boot(attempt_id, record):
            return "host_rebooted", "the host rebooted"
        return KILLED

    def forget(self, attempt_id: str) -> None:
        self._orders.pop(attempt_id, None)
        self._inherited.pop(attempt_id, None)
        (self._records / attempt_id / _RECORD_FILE).unlink(missing_ok=True)
        shutil.rmtree(self._records / attempt_id, ignore_errors=True)

    def _last_words(self, attempt_id: str) -> Report | None:
        folder, record = self._records / attempt_id, self._inherited.get(attempt_id)
        with suppress(FileNotFoundError, ValueError):
            return codec.loads(Report, (folder / RESULT_FILE).read_text())
        # Only within one boot: a power cut can take the mark with it.
        if record and record.boot_id == _boot_id() and not (folder / BEGUN_FILE).exists():
            why = "its agent restarted before the attempt began"
            return Report(attempt_id, Phase.ENDED, record.gpu_uuids, declined=why, job_id=record.job_id)
        return None

    def _is_from_earlier_boot(self, attempt_id: str, record: _Record) -> bool:
        if record.boot_id:
            return record.boot_id != _boot_id()
        with suppress(OSError):
            return (self._records / attempt_id / _RECORD_FILE).stat().st_mtime < psutil.boot_time()
        return False

    async def _connect(self, folder: Path) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        try:
            with _socket_in(folder) as address:
                return await asyncio.open_unix_connection(address, limit=_MAX_REPORT_BYTES)
        except (ConnectionError, FileNotFoundError):
            return None


async def kill_orphans(attempt_id: str, timeout: float) -> str | None:
    """The last resort, for when both of a supervisor's processes were killed and its descendants fell to init.

    They are known by the attempt's random id in their environment, or by descent from one that has it. Returns a
    sentence about those that outlive SIGKILL by `timeout`.
    """
    while True:
        try:  # Reading the environment of a process that is stuck in a driver can block.
            orphans = await asyncio.wait_for(asyncio.to_thread(_marked, attempt_id), max(timeout, _SEARCH_PATIENCE))
        except TimeoutError:
            return "a process on the node is stuck in the kernel, and hides what is left of the attempt"
        if not orphans:
            return None
        died = await asyncio.gather(*(_kill(process, timeout) for process in orphans))
        if names := {each.pid: name for (each, name), dead in zip(orphans.items(), died, strict=True) if not dead}:
            return describe_survivors(names, timeout)


async def _kill(process: psutil.Process, timeout: float) -> bool:
    """Says whether it died in time."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return True
    try:
        if process.is_running():  # By its start time: the pidfd is of that process, not of a later one.
            with suppress(ProcessLookupError, PermissionError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            await asyncio.wait_for(pipes.exit_of(pidfd), timeout)
    except TimeoutError:
        return False
    finally:
        os.close(pidfd)
    return True


def _marked(attempt_id: str) -> dict[psutil.Process, str]:
    """With their names."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in found and process.environ().get(OWNER_VARIABLE) == attempt_id:
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        found[each] = each.name()
    return found


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@contextmanager
def _socket_in(folder: Path) -> Iterator[str]:
    """A short path to the folder's socket, however long the folder's own is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
