"""Which processes an attempt owns: the supervisor's descendants, those that detached included."""

import ctypes
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from nodeagent.model.units import format_duration

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(eq=False)
class Process:
    """One process, as it was when it was looked at."""

    pid: int
    name: str
    zombie: bool
    parent: int
    group: int
    session: int
    started: int  # Tells it from a later process with the same pid.
    children: list["Process"] = field(default_factory=list)

    def send(self, number: int) -> None:
        """Never reaches a stranger that has been given the pid since."""
        with suppress(ProcessLookupError, PermissionError):
            pidfd = os.pidfd_open(self.pid)
            try:
                if (current := _look_at(self.pid)) and current.started == self.started:
                    signal.pidfd_send_signal(pidfd, number)
            finally:
                os.close(pidfd)

    def handles(self, number: int) -> bool:
        """Whether it has a handler for the signal, or has blocked it so as to wait for it."""
        masks = [line[7:] for line in self.read("status").splitlines() if line.startswith((b"SigCgt:", b"SigBlk:"))]
        return any(int(mask, 16) >> number - 1 & 1 for mask in masks)

    def variable(self, name: str) -> str | None:
        """As it was at exec."""
        entries = (entry.partition("=") for entry in os.fsdecode(self.read("environ")).split("\0"))
        return next((value for key, _, value in entries if key == name), None)

    def read(self, name: str) -> bytes:
        """A file in /proc. Those that show its memory can block while it is stuck in a driver: read them in a fork."""
        try:
            with open(f"/proc/{self.pid}/{name}", "rb") as file:
                return file.read()
        except OSError:
            return b""

    def link(self, name: str) -> str:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return ""


def adopt_orphans() -> None:
    """From now on, a descendant whose parent dies becomes our child, not init's. Forks do not inherit this."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def children(parent: int) -> list[Process]:
    """Each with all of its own descendants."""
    looks = (_look_at(int(entry)) for entry in os.listdir("/proc") if entry.isdecimal())
    processes = {each.pid: each for each in looks if each}
    for each in processes.values():
        if each.parent in processes:
            processes[each.parent].children.append(each)
    return processes[parent].children if parent in processes else []


def walk(roots: Iterable[Process]) -> Iterator[Process]:
    """These and their descendants, parents first."""
    pending = list(roots)
    for process in pending:
        pending += process.children
        yield process


def reap(on_exit: Callable[[int, int], None]) -> bool:
    """Collects the children that have exited, and says whether any are left. A signal N is given as -N."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        on_exit(pid, os.waitstatus_to_exitcode(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def describe_survivors(names: Mapping[int, str], timeout: float) -> str:
    listed = [f"{name} (pid {pid})" for pid, name in sorted(names.items())]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"{', '.join(listed[:8])}{more} outlived SIGKILL by {format_duration(timeout)}"


def _look_at(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
    except OSError:
        return None
    if not (fields := tail.split()):
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    parent, group, session, threads, started = (int(fields[index]) for index in (1, 2, 3, 17, 19))
    # A process whose first thread has exited shows as a zombie, while another may be stuck in a driver.
    return Process(pid, name, fields[0] == b"Z" and threads <= 1, parent, group, session, started)
