"""Starts and stops the daemons that run in the background on this machine."""

import fcntl
import os
import pwd
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodeagent.config import load_config
from nodeagent.errors import NodeagentError, RefusedError, UnavailableError
from nodeagent.gpus.simulated import Simulation
from nodeagent.home import Home, host_name
from nodeagent.statedir import StateDir

_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 15.0


@dataclass(frozen=True)
class Daemon:
    name: str
    state: StateDir
    arguments: tuple[str, ...]
    log_file: Path | None = None  # By default, in the state folder.
    account: str | None = None  # By default, this process's.
    program: Sequence[str] = (sys.executable, "-P", "-m", "nodeagent")

    @property
    def log(self) -> Path:
        return self.log_file or self.state.path / "daemon.log"


@dataclass(frozen=True)
class Layout:
    """A fleet's daemons. It is stored, so that a later `local up` starts the same ones."""

    simulate: str | None = None
    node: str | None = None  # The real node's name.
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES, in the shell that first brought it up.

    @classmethod
    def of(cls, simulate: str | None) -> "Layout":
        if simulate is not None:
            return cls(str(Simulation.parse(simulate)))
        return cls(None, load_config().agent.name or host_name(), os.environ.get("CUDA_VISIBLE_DEVICES"))

    def coordinator(self, folder: Path) -> Daemon:
        outputs = load_config().coordinator.output_root or str(Home.current().outputs)
        return Daemon("the coordinator", StateDir(folder / "coordinator"), ("coordinator", "--output-root", outputs))

    def agents(self, folder: Path) -> list[Daemon]:
        def agent(name: str, *flags: str) -> Daemon:
            arguments = ("agent", "--name", name, "--coordinator-dir", str(folder / "coordinator"), *flags)
            return Daemon(name, StateDir(folder / "agents" / name), arguments)

        if self.simulate is None:
            return [agent(self.node or host_name())]
        numbers = range(Simulation.parse(self.simulate).nodes)
        return [agent(f"sim-{n}", "--simulate", self.simulate, "--address", f"127.0.0.{n + 2}") for n in numbers]

    def start_missing(self, folder: Path, lifeline: int | None = None) -> list[subprocess.Popen[bytes]]:
        """Starts them side by side, and returns once each new agent has joined the coordinator."""
        missing = [daemon for daemon in (self.coordinator(folder), *self.agents(folder)) if not daemon.state.owner()]
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        env |= {} if self.visible_gpus is None else {"CUDA_VISIBLE_DEVICES": self.visible_gpus}
        started = [(daemon, *_spawn(daemon, env, lifeline)) for daemon in missing]
        try:
            for daemon, process, ready, log_start in started:
                if not select.select([ready], [], [], _START_TIMEOUT)[0] or not os.read(ready, 16):
                    raise _why_not(daemon, process, log_start)
        except BaseException:
            for _, process, _, _ in started:
                process.kill()
                process.wait()
            raise
        finally:
            for _, _, ready, _ in started:
                os.close(ready)
        return [process for _, process, _, _ in started]


def restart(daemon: Daemon) -> None:
    """Returns once it is of use. An agent that cannot reach its coordinator is left to keep trying."""
    terminate([daemon])
    daemon.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    process, ready, log_start = _spawn(daemon, dict(os.environ), None)
    with open(ready, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], _START_TIMEOUT)[0]:
            raise UnavailableError(f"{daemon.name} is not ready after {_START_TIMEOUT:.0f} s", f"see {daemon.log}")
        if not pipe.read(16):
            raise _why_not(daemon, process, log_start)


def terminate(daemons: Sequence[Daemon]) -> None:
    pidfds = []
    for daemon in daemons:
        with suppress(ProcessLookupError):
            if pid := daemon.state.owner():
                pidfds.append(os.pidfd_open(pid))
                signal.pidfd_send_signal(pidfds[-1], signal.SIGTERM)
    deadline = time.monotonic() + _STOP_TIMEOUT
    for pidfd in pidfds:
        if not select.select([pidfd], [], [], max(deadline - time.monotonic(), 0))[0]:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [])
        os.close(pidfd)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _spawn(daemon: Daemon, env: dict[str, str], lifeline: int | None) -> tuple[subprocess.Popen[bytes], int, int]:
    """The process, the pipe on which it will say that it is ready, and where its part of the log begins."""
    daemon.state.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    ready, tell = os.pipe()
    flags = ["--state-dir", str(daemon.state.path), "--ready-fd", str(tell)]
    flags += [] if lifeline is None else ["--lifeline-fd", str(lifeline)]
    with daemon.log.open("ab") as log:
        log_start = log.tell()
        process = subprocess.Popen(
            [*daemon.program, *daemon.arguments, *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[tell] if lifeline is None else [tell, lifeline],
            start_new_session=True,  # Ctrl-C is for the CLI, which turns it into a cancel.
            **_identity(daemon.account, env),
        )
    os.close(tell)
    return process, ready, log_start


def _identity(account: str | None, env: dict[str, str]) -> dict[str, Any]:
    if account is None:
        return {"env": env}
    found = pwd.getpwnam(account)
    env = env | {"HOME": found.pw_dir, "USER": account, "LOGNAME": account}
    return {"env": env, "user": found.pw_uid, "group": found.pw_gid, "extra_groups": [], "cwd": "/"}


def _why_not(daemon: Daemon, process: subprocess.Popen[bytes], log_start: int) -> NodeagentError:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=5)
    said = daemon.log.read_bytes()[log_start:].decode(errors="replace").strip()
    kind = RefusedError if process.returncode == 2 else NodeagentError
    return kind(f"{daemon.name} did not start: {said.rpartition('error: ')[2][-2000:] or 'it said nothing'}")
