"""Joins this process's terminal, or its pipes, to a command in a job."""

import os
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from nodeagent.cli import report
from nodeagent.cli.common import say
from nodeagent.cli.following import Canceller, await_start
from nodeagent.client.client import Client
from nodeagent.client.visit import Visit
from nodeagent.errors import NodeagentError
from nodeagent.model.spec import Terminal
from nodeagent.model.status import JobStatus
from nodeagent.model.visit import Input

_STDIN, _STDOUT = 0, 1
_REDIAL_PAUSE = 0.5


def this_terminal() -> Terminal:
    kind = os.environ.get("TERM", "xterm")
    for descriptor in (_STDOUT, _STDIN):
        with suppress(termios.error):
            return Terminal(*termios.tcgetwinsize(descriptor), kind)
    return Terminal(kind=kind)


def run_inside(
    client: Client, job: JobStatus, command: Sequence[str], group: str | None, rank: int | None, wants_tty: bool | None
) -> int:
    """Returns the command's exit code."""
    has_tty = os.isatty(_STDIN) and os.isatty(_STDOUT) if wants_tty is None else wants_tty
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))  # With the terminal put back.
    with (
        client._visit(job, command, group, rank, this_terminal() if has_tty else None) as visit,
        (_at_the_terminal if has_tty else _passing_interrupt)(visit.tell),
    ):
        visit.feed(_read)
        for output in visit:
            _show(output.data, is_stderr=output.is_stderr)
            if output.HasField("exit_code"):
                return output.exit_code
    raise NodeagentError("the command's exit code was lost")


def attend(client: Client, job: JobStatus) -> int:
    """Stays with a job that has a terminal, and returns the code to exit with. Closing ours cancels it."""
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is not signal.SIG_IGN]
    canceller, keyboard = Canceller(client, job, [signal.SIGINT, *fatal]), _Keyboard(client, job)
    try:
        if await_start(client, job).started_at is not None:
            try:
                with _at_the_terminal(keyboard.tell), keyboard.connected():
                    for chunk in client.logs(job, rank=0, follow=True, attempt=1):
                        _show(chunk.data)
            except OSError:  # Nobody can see it any more.
                client.cancel(job)
            except NodeagentError as error:
                say(f"the terminal is lost: {error.message}")
        job = client.wait(job)
    finally:
        canceller.finish()
    was_shown = job.failure and job.failure.code == "worker_failed" and job.failure.rank == 0 and job.started_at
    for line in [
        *report.whereabouts(job),
        f"job {job.id} exited with code {job.exit_code}" if was_shown else report.outcome(job),
    ]:
        say(line)
    return 128 + canceller.signal if canceller.signal and job.state == "cancelled" else job.exit_code or 0


class _Keyboard:
    """Types at a job's own terminal, which outlasts the coordinator and the agent. So this dials again."""

    def __init__(self, client: Client, job: JobStatus) -> None:
        self._client, self._job = client, job
        self._visit: Visit | None = None
        self._online, self._done = threading.Event(), False

    def tell(self, message: Input) -> None:
        if visit := self._visit:
            visit.tell(message)

    @contextmanager
    def connected(self) -> Iterator[None]:
        for work in (self._keep_dialling, self._type):
            threading.Thread(target=work, daemon=True).start()
        try:
            yield
        finally:
            self._done = True

    def _keep_dialling(self) -> None:
        while not self._done:
            with suppress(NodeagentError), self._client._visit(self._job, ()) as self._visit:
                self.tell(Input(resize=this_terminal()))
                self._online.set()
                for _ in self._visit:
                    pass
            self._online.clear()
            time.sleep(_REDIAL_PAUSE)

    def _type(self) -> None:
        with suppress(OSError):
            while data := _read():
                self._online.wait()
                if visit := self._visit:
                    visit.write(data)
        self._online.wait()
        self.tell(Input(end=True))


@contextmanager
def _at_the_terminal(tell: Callable[[Input], None]) -> Iterator[None]:
    """Every key goes to the other end, Ctrl-C too, and so does each change of size."""
    signal.signal(signal.SIGWINCH, lambda number, frame: tell(Input(resize=this_terminal())))
    tell(Input(resize=this_terminal()))
    modes = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None
    try:
        if modes:
            tty.setraw(_STDIN, termios.TCSADRAIN)  # What has been typed ahead is kept.
        yield
    finally:
        if modes:
            with suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSADRAIN, modes)


@contextmanager
def _passing_interrupt(tell: Callable[[Input], None]) -> Iterator[None]:
    """The first Ctrl-C is the command's. A second leaves at once."""

    def on_interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tell(Input(interrupt=True))

    before = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _read() -> bytes:
    """Unbuffered: a thread that holds the lock of sys.stdin would abort the interpreter's exit."""
    return os.read(_STDIN, 1 << 17) if sys.stdin else b""


def _show(data: bytes, *, is_stderr: bool = False) -> None:
    stream = (sys.stderr if is_stderr else sys.stdout).buffer
    stream.write(data)
    stream.flush()
