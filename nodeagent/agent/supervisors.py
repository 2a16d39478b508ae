"""The agent's side of its supervisors: it starts them, talks to them, and finds them again after a restart."""

import asyncio
import os
import shutil
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import psutil

from nodeagent.agent import accounts, pipes, vetting
from nodeagent.agent.assignment import BEGUN_FILE, KILLED, RESULT_FILE, SUPERVISOR_FOLDER, Assignment, NodeSettings
from nodeagent.agent.cgroups import Cgroup, Cgroups
from nodeagent.agent.children import Child, Children
from nodeagent.agent.orphans import kill_orphans
from nodeagent.agent.supervisor.confinement import JOB, SUPERVISOR
from nodeagent.agent.tenants import Tenants, give
from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.model.attempt import Goal, Order, Phase, Report
from nodeagent.model.status import Failure
from nodeagent.statedir import sync_in_background, write_atomically
from nodeagent.venvs.disk import discard

__all__ = ["Supervisors", "kill_orphans"]

FORMAT = 1  # Of an attempt's folder, and of the lines on its socket.
_RECORD_FILE = "record.json"
_SOCKET, _DOOR = "socket", "door"  # For orders and reports, and for visits. An earlier release made no door.
_MAX_REPORT_BYTES = 32 << 20
_MAX_UNREAD_BYTES = 32 << 20  # Of orders to a supervisor that its user has stopped.
_RECONNECT_DELAY = 0.01


@dataclass(frozen=True)
class _Record:
    format: int
    gpu_uuids: tuple[str, ...] = ()
    job_id: str = ""
    boot_id: str | None = None  # None from an earlier release, whose supervisors wrote no BEGUN_FILE either.
    user: str = ""
    grace: float = 0.0
    cgroup: Cgroup = field(default_factory=Cgroup)
    remit: vetting.Remit | None = None  # For a supervisor that runs as another account.

    def first_report(self, attempt_id: str) -> Report:
        return Report(attempt_id, gpu_uuids=self.gpu_uuids, job_id=self.job_id, user=self.user)

    def parse(self, attempt_id: str, text: bytes) -> Report:
        return self.remit.vet(text, self.first_report(attempt_id)) if self.remit else codec.loads(Report, text)


class Supervisors:
    def __init__(self, node: NodeSettings, children: Children) -> None:
        self._children, self._kill_timeout = children, node.kill_timeout
        self._run_as = node.run_as if accounts.switches(node.run_as) else None
        self._tenants, self._cgroups = Tenants(node), Cgroups(node)
        self._records = node.records
        self._records.mkdir(exist_ok=True)
        if self._run_as:
            self._tenants.open_up()
        self._orders: dict[str, Order] = {}  # The latest for each, to repeat on a new connection.
        self._writers: dict[str, asyncio.StreamWriter] = {}
        self._known: dict[str, _Record] = {}
        self._inherited: set[str] = set()  # Those that an earlier agent started.
        self._refused: dict[str, Report] = {}  # The results of those that got no supervisor.
        self._enforcers: dict[str, asyncio.Task[None]] = {}
        self._removals: set[asyncio.Task[None]] = set()

    def left_behind(self) -> Iterator[Report]:
        """The attempts that an earlier agent had, as far as is known before their supervisors speak."""
        for folder in self._records.iterdir():
            try:
                record = codec.loads(_Record, (folder / _RECORD_FILE).read_text())
            except FileNotFoundError:  # The agent died before it started a supervisor, or while forgetting one.
                self._remove(folder)
                continue
            except ValueError:  # Cut short by a power failure, which ended the supervisor too.
                record = _Record(FORMAT)
            if record.format > FORMAT:
                raise RefusedError(f"{folder} was written by a later release", hint="upgrade nodeagent")
            self._known[folder.name] = record
            self._inherited.add(folder.name)
            yield record.first_report(folder.name)

    async def start(self, assignment: Assignment, snapshot: IO[bytes] | None) -> None:
        attempt_id, launch = assignment.attempt_id, assignment.launch
        record = _Record(FORMAT, tuple(launch.gpus), launch.job_id, _boot_id(), launch.user, launch.spec.grace)
        account = None
        if self._run_as:
            try:
                account = await asyncio.to_thread(accounts.account_for, self._run_as, launch.user)
                node, theirs = assignment.node, self._tenants.admit(account)
                theirs = replace(theirs, millicpus=node.millicpus, gpu_cpus=node.gpu_cpus, warning=node.warning)
                assignment = replace(assignment, node=theirs)
            except RefusedError as error:
                failure = Failure(assignment.node.name, error.message, "no_account", hint=error.hint)
                self._refused[attempt_id] = replace(record.first_report(attempt_id), phase=Phase.ENDED, failure=failure)
                return
            record = replace(record, remit=vetting.Remit.of(assignment, account.name, account.uid))
            if not launch.is_prefetch:
                self._tenants.note_owner(attempt_id, account.name)
        record = self._known[attempt_id] = replace(record, cgroup=await self._cgroups.create(assignment))
        await self._spawn(replace(assignment, cgroups=record.cgroup.folders), record, account, snapshot)

    def forward(self, order: Order) -> None:
        self._orders[order.attempt_id] = order
        record = self._known.get(order.attempt_id)
        if order.goal is Goal.STOP and record and record.cgroup.folders and order.attempt_id not in self._enforcers:
            self._enforcers[order.attempt_id] = asyncio.create_task(self._enforce_stop(record))
        if writer := self._writers.get(order.attempt_id):
            writer.write(codec.dumps(order).encode() + b"\n")
            if writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                writer.transport.abort()

    async def reports(self, attempt_id: str) -> AsyncIterator[Report]:
        """Until the attempt has ended, or its supervisor is gone without a result. Its cgroup is emptied first."""
        if refusal := self._refused.pop(attempt_id, None):
            yield refusal
            return
        record, report = self._known[attempt_id], Report(attempt_id)
        async with aclosing(self._listen(attempt_id, record)) as spoken:
            async for report in spoken:
                self._cgroups.let_go(attempt_id)
                if report.phase is Phase.ENDED:
                    break
                yield report
        if enforcer := self._enforcers.get(attempt_id):
            enforcer.cancel()
        if report.phase is Phase.ENDED:
            if record.cgroup.folders:  # Root can kill what the job's own account could not.
                report = replace(report, unkillable=await record.cgroup.kill(JOB, self._kill_timeout))
            yield report
            return
        unkillable = await record.cgroup.kill(JOB, self._kill_timeout)
        unkillable = await record.cgroup.kill(SUPERVISOR, self._kill_timeout) or unkillable
        if last_words := self._last_words(attempt_id, record):
            if record.remit:  # The job can write this file, so it proves nothing about what is left.
                unkillable = unkillable or await kill_orphans(attempt_id, self._kill_timeout)
            else:
                unkillable = unkillable or last_words.unkillable
            yield replace(last_words, log_ends=last_words.log_ends or report.log_ends, unkillable=unkillable)

    async def knock(self, attempt_id: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        """A connection for one visit."""
        if attempt_id not in self._known:
            return None
        return await self._connect(self._records / attempt_id, _DOOR, vetting.MAX_BYTES)

    def predates_visits(self, attempt_id: str) -> bool:
        return attempt_id in self._inherited and not (self._records / attempt_id / _DOOR).exists()

    def why_lost(self, attempt_id: str) -> tuple[str, str]:
        """The code and the message for an attempt whose supervisor is gone without a result."""
        if attempt_id in self._inherited and self._is_from_earlier_boot(attempt_id, self._known[attempt_id]):
            return "host_rebooted", "the host rebooted"
        return KILLED

    def forget(self, attempt_id: str) -> None:
        self._orders.pop(attempt_id, None)
        self._inherited.discard(attempt_id)
        if enforcer := self._enforcers.pop(attempt_id, None):
            enforcer.cancel()
        self._cgroups.let_go(attempt_id)
        if (record := self._known.pop(attempt_id, None)) and record.cgroup.folders:
            self._removals.add(removal := asyncio.create_task(record.cgroup.remove(self._kill_timeout)))
            removal.add_done_callback(self._removals.discard)
        (self._records / attempt_id / _RECORD_FILE).unlink(missing_ok=True)
        self._remove(self._records / attempt_id)

    async def _spawn(
        self, assignment: Assignment, record: _Record, account: accounts.Account | None, snapshot: IO[bytes] | None
    ) -> None:
        folder = self._records / assignment.attempt_id
        stdin_fd, stdin = await pipes.to_child()
        try:
            folder.mkdir(mode=0o700)
            with _listening(folder, _SOCKET) as listener, _listening(folder, _DOOR) as door:
                if account:
                    give(assignment.record, account)
                    folder.chmod(0o711)
                write_atomically(folder / _RECORD_FILE, codec.dumps(record))
                descriptors = [stdin_fd, *(each.fileno() for each in (listener, door, snapshot) if each)]
                self._children.start(Child("supervisor", account, assignment.cgroups), descriptors)
            stdin.write(codec.dumps(assignment).encode())
            sync_in_background(folder / _RECORD_FILE, folder, self._records)
        finally:
            os.close(stdin_fd)
            stdin.close()

    async def _enforce_stop(self, record: _Record) -> None:
        """A job can suspend its supervisor. One that works needs the grace, a `kill_timeout`, and time to tidy up."""
        await asyncio.sleep(record.grace + 2 * self._kill_timeout)
        await record.cgroup.kill(SUPERVISOR, self._kill_timeout)

    async def _listen(self, attempt_id: str, record: _Record) -> AsyncGenerator[Report]:
        """Until the supervisor is gone, or says what none would.

        Both of a supervisor's processes hold its listening socket. If the inner one dies, our next connection reaches
        the outer one, which ends the attempt.
        """
        limit = vetting.MAX_BYTES if record.remit else _MAX_REPORT_BYTES
        while connection := await self._connect(self._records / attempt_id, _SOCKET, limit):
            reader, self._writers[attempt_id] = connection
            if order := self._orders.get(attempt_id):
                self.forward(order)
            try:
                while (line := await reader.readline()).endswith(b"\n"):
                    yield record.parse(attempt_id, line)
                    if record.remit:  # A flood gets a share of our time, not all of it.
                        await asyncio.sleep(len(line) / vetting.MAX_BYTES)
            except ValueError:
                return
            except OSError:
                pass
            finally:
                self._writers.pop(attempt_id).close()
            await asyncio.sleep(_RECONNECT_DELAY)

    def _last_words(self, attempt_id: str, record: _Record) -> Report | None:
        folder = self._records / attempt_id / (SUPERVISOR_FOLDER if record.remit else "")
        read = record.remit.read if record.remit else Path.read_bytes
        with suppress(OSError, ValueError):
            return record.parse(attempt_id, read(folder / RESULT_FILE))
        # Only within one boot: a power cut can take the mark with it.
        if attempt_id in self._inherited and record.boot_id == _boot_id() and not os.path.lexists(folder / BEGUN_FILE):
            why = "its agent restarted before the attempt began"
            return replace(record.first_report(attempt_id), phase=Phase.ENDED, declined=why)
        return None

    def _remove(self, folder: Path) -> None:
        """Whatever else an account has put in its part goes to its own folder, for a sweep under that account."""
        theirs = folder / SUPERVISOR_FOLDER
        if theirs.exists():
            for name in (BEGUN_FILE, RESULT_FILE):
                with suppress(OSError):
                    (theirs / name).unlink()
            try:
                theirs.rmdir()
            except OSError:
                owner = self._tenants.owner(folder.name)
                if not (owner and discard(theirs, into=self._tenants.folder(owner))):
                    return
        shutil.rmtree(folder, ignore_errors=True)

    def _is_from_earlier_boot(self, attempt_id: str, record: _Record) -> bool:
        if record.boot_id:
            return record.boot_id != _boot_id()
        with suppress(OSError):
            return (self._records / attempt_id / _RECORD_FILE).stat().st_mtime < psutil.boot_time()
        return False

    async def _connect(
        self, folder: Path, name: str, limit: int
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        try:
            with _socket_in(folder, name) as address:
                return await asyncio.open_unix_connection(address, limit=limit)
        except (ConnectionError, FileNotFoundError):
            return None


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@contextmanager
def _listening(folder: Path, name: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener, _socket_in(folder, name) as address:
        listener.bind(address)
        os.chmod(address, 0o600)
        listener.listen(socket.SOMAXCONN)
        yield listener


@contextmanager
def _socket_in(folder: Path, name: str) -> Iterator[str]:
    """A short path to a socket in the folder, however long the folder's own is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
