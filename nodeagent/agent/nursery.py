"""Forks the agent's children. It has done their imports, which would otherwise be most of a warm job's start.

The agent cannot fork them itself: it has gRPC's threads. This process ends with the agent, and its children do not.
"""

import encodings.utf_8_sig  # noqa: F401
import gc
import os
import signal
import socket
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import nodeagent.venvs.builder  # noqa: F401  # Like the codec above, it would be imported on first use.
from nodeagent.agent.assignment import Assignment
from nodeagent.agent.children import Child
from nodeagent.agent.reader import Errand
from nodeagent.agent.reader.main import read
from nodeagent.agent.supervisor.confinement import Confinement
from nodeagent.agent.supervisor.main import supervise
from nodeagent.agent.supervisor.prepare import Update
from nodeagent.model import codec
from nodeagent.model.attempt import Order, Report

_MAX_REQUEST_BYTES = 64 << 10


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps them.
    for kind in (Child, Assignment, Errand, Order, Report, Update):
        codec.builder(kind)  # Here once, and not in every child.
    gc.freeze()  # Keeps the pages that they share with us from being copied.
    requests = socket.socket(fileno=0)
    while (request := socket.recv_fds(requests, _MAX_REQUEST_BYTES, 4))[0]:
        child, descriptors = codec.loads(Child, request[0]), request[1]
        with suppress(OSError):  # With no child, the descriptors close, and the agent sees that.
            if os.fork() == 0:
                _become(child, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become(child: Child, descriptors: Sequence[int]) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with suppress(OSError):
            Path("/proc/self/comm").write_text(f"na-{child.role}")
        stdin, *others = descriptors
        os.dup2(stdin, 0)
        os.close(stdin)
        if child.account or child.cgroups:
            with suppress(OSError):  # The agent's unit may shield it from the kernel's out-of-memory killer.
                Path("/proc/self/oom_score_adj").write_text("0")
        confinement = Confinement(child.cgroups)
        if child.account:
            child.account.become()
        if child.role == "supervisor":
            supervise(confinement, *others)
        else:
            read(*others)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
