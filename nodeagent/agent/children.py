"""The one way in which the agent starts a process that touches a job's files."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.agent.accounts import Account
from nodeagent.model import codec

# What a Python needs in order to find itself and us. The agent's other variables stay with the agent.
_INHERITED = ("HOME", "PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE", "NODEAGENT_LOCK_DIR")


@dataclass(frozen=True)
class Child:
    """All that the nursery learns of one. What is secret goes to the child itself, or later ones would inherit it."""

    role: str
    account: Account | None = None  # None is the agent's own user.
    cgroups: tuple[str, ...] = ()


class Children:
    """Has the nursery fork them."""

    def __init__(self) -> None:
        self._start_nursery()

    def start(self, child: Child, descriptors: Sequence[int]) -> None:
        """The first descriptor becomes the child's stdin, and its main function gets the others."""
        request = codec.dumps(child).encode()
        try:
            socket.send_fds(self._socket, [request], descriptors)
        except ConnectionError:  # Someone killed the nursery, which its children do not mind.
            self.close()
            self._start_nursery()
            socket.send_fds(self._socket, [request], descriptors)

    def close(self) -> None:
        self._socket.close()
        self._nursery.kill()
        self._nursery.wait()

    def _start_nursery(self) -> None:
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        if path := os.environ.get("PYTHONPATH"):
            env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in path.split(os.pathsep))
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # A frozen nursery must not freeze the agent.
        with theirs:
            self._nursery = subprocess.Popen(
                [sys.executable, "-P", "-X", "utf8", "-m", "nodeagent.agent.nursery"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,
            )
