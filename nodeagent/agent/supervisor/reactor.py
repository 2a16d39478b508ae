"""A small event loop over pipes, sockets, child exits and deadlines."""

import ctypes
import math
import os
import selectors
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nodeagent.agent.supervisor import family, terminal

NEVER = math.inf
_TFD_TIMER_ABSTIME = 1


def now() -> float:
    """The clock of every deadline. Nobody sets it, and it runs on while the host is suspended, as a lease does."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Reactor:
    def __init__(self, on_terminate: Callable[[], None], before_exec: Callable[[], None] | None = None) -> None:
        """`before_exec` runs in each process that `spawn` starts."""
        self._selector = selectors.DefaultSelector()
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._deadlines: dict[Callable[[], None], float] = {}
        self._on_terminate, self._before_exec = on_terminate, before_exec
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda number, frame: None)
        self.watch(self._signals, self._signalled)
        self._alarm = _Alarm()
        self.watch(self._alarm.descriptor, lambda: None)

    def watch(self, descriptor: int, on_ready: Callable[[], object], *, writing: bool = False) -> None:
        self._selector.register(descriptor, selectors.EVENT_WRITE if writing else selectors.EVENT_READ, on_ready)

    def unwatch(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def watch_child(self, pid: int, on_exit: Callable[[int], None]) -> None:
        self._on_exit[pid] = on_exit

    def call_at(self, deadline: float, callback: Callable[[], None]) -> None:
        """A callback has one deadline at most: this replaces any other."""
        self._deadlines[callback] = deadline

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        output: int,
        on_exit: Callable[[int], None],
        cpus: Collection[int] = (),
        *,
        stdin: int | None = None,
        errors: int | None = None,
    ) -> int:
        """Starts a process in a session of its own, bound to `cpus` if there are any, and returns its pid.

        A `stdin` is for one that a person attends to. If it is a terminal, it becomes the session's.
        """

        def prepare() -> None:
            if stdin is not None:
                terminal.obey()
            if self._before_exec:  # First, since a move to another cpuset undoes a binding.
                self._before_exec()
            if cpus:
                with suppress(OSError):  # Unbound, it is only slower.
                    os.sched_setaffinity(0, cpus)

        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=output,
            stderr=output if errors is None else errors,
            start_new_session=True,
            preexec_fn=prepare if cpus or stdin is not None else self._before_exec,
        )
        process.returncode = 0  # Or Popen would try to reap it too, and take the real code from us.
        self.watch_child(process.pid, on_exit)
        return process.pid

    def fork(self, work: Callable[[], None], on_exit: Callable[[int], None] = lambda status: None) -> None:
        """For work that may block, which no deadline here must wait for."""
        parent = os.getpid()
        if pid := os.fork():
            self.watch_child(pid, on_exit)
            return
        try:
            family.die_with(parent)  # It holds our leases and our socket.
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def run_until(self, done: Callable[[], object], deadline: float = NEVER) -> None:
        while not done() and now() < deadline:
            self._alarm.set(min([deadline, *self._deadlines.values()]))
            for key, _ in self._selector.select():
                if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed it.
                    key.data()
            for callback in list(self._deadlines):  # Last, since an order that has just arrived may have moved one.
                if self._deadlines[callback] <= now():
                    del self._deadlines[callback]
                    callback()

    def reap(self) -> bool:
        """Says whether any child is left."""
        return family.reap(self._exited)

    def _signalled(self) -> None:
        if signal.SIGTERM in os.read(self._signals, 4096):
            self._on_terminate()
        self.reap()

    def _exited(self, pid: int, code: int) -> None:
        if on_exit := self._on_exit.pop(pid, None):
            on_exit(code)


class _Alarm:
    """A timerfd. The selector's own timeout stands still during a suspend, and overflows at 25 days."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = int(self._libc.timerfd_create(time.CLOCK_BOOTTIME, os.O_CLOEXEC))
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot make a timer")

    def set(self, deadline: float) -> None:
        nanoseconds = 0 if deadline == NEVER else max(math.ceil(deadline * 1e9), 1)  # Zero disarms it.
        itimerspec = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds, 10**9))
        self._libc.timerfd_settime(self.descriptor, _TFD_TIMER_ABSTIME, itimerspec, None)


class Lines:
    """Calls back with each whole line from a pipe or a socket."""

    def __init__(self, reactor: Reactor, descriptor: int, on_line: Callable[[bytes], None]) -> None:
        self.open = True
        self._reactor, self._descriptor, self._on_line = reactor, descriptor, on_line
        self._pending = b""
        reactor.watch(descriptor, self._read)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._reactor.unwatch(self._descriptor)
            os.close(self._descriptor)

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, 1 << 20)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            self._on_line(line)
        if not data:
            self.close()
