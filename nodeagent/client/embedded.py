"""A fleet that lives for one command."""

import fcntl
import os
import select
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nodeagent.client.daemons import Layout, locked
from nodeagent.client.locating import Locate, in_folder
from nodeagent.errors import UnavailableError
from nodeagent.home import Home
from nodeagent.statedir import StateDir
from nodeagent.wire.channel import Target


@contextmanager
def embedded_fleet(simulate: str | None) -> Iterator[Locate]:
    layout, parent = Layout.of(simulate), Home.current().state / "embedded"
    with locked(parent):
        for abandoned in filter(_is_abandoned, parent.glob("run-*")):
            shutil.rmtree(abandoned, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
        in_use = os.open(folder, os.O_DIRECTORY)
        fcntl.flock(in_use, fcntl.LOCK_EX)
    lifeline, our_end = os.pipe()
    held = os.fdopen(our_end, "wb")
    processes: list[subprocess.Popen[bytes]] = []
    coordinator = layout.coordinator(folder)

    def locate() -> Target:
        if held.closed:
            raise UnavailableError("a daemon of the embedded fleet has died, which ends its jobs")
        return in_folder(coordinator.state)()

    try:
        processes += layout.start_missing(folder, lifeline)
        _cut_when_one_dies(processes, held)
        yield locate
    finally:
        held.close()
        os.close(lifeline)
        for process in processes:
            process.wait()
        shutil.rmtree(folder, ignore_errors=True)
        os.close(in_use)


def _cut_when_one_dies(processes: Sequence[subprocess.Popen[bytes]], lifeline: IO[bytes]) -> None:
    """Nobody would restart it, and its job would wait for it for ever."""
    pidfds = [os.pidfd_open(process.pid) for process in processes]

    def watch() -> None:
        select.select(pidfds, [], [])
        lifeline.close()
        for pidfd in pidfds:
            os.close(pidfd)

    threading.Thread(target=watch, daemon=True).start()


def _is_abandoned(folder: Path) -> bool:
    """Left by a run that was killed, and whose agents have since stopped its jobs."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return not any(StateDir(agent).owner() for agent in folder.glob("agents/*"))
        finally:
            os.close(descriptor)
    return False
