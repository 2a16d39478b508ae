"""Keeps a forward to a cluster's dashboard open after the command that asked for it, until the cluster ends."""

import subprocess
import sys
from contextlib import suppress

from nodeagent.backends.executor import DASHBOARD_PORT
from nodeagent.backends.targets import find_target
from nodeagent.backends.work import Kind
from nodeagent.client.forwarding import PortForward
from nodeagent.errors import NodeagentError, UnavailableError


def start(target: str, cluster: str) -> tuple[int, str]:
    """The pid of the process that holds the forward, and the forward's URL."""
    command = [sys.executable, "-P", "-m", __name__, target, cluster]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, start_new_session=True)
    assert process.stdout is not None
    with process.stdout:
        if not (url := process.stdout.readline().decode().strip()):
            raise UnavailableError(f"the forward to the cluster {cluster} exited with code {process.wait()}")
    return process.pid, url


def _serve(target: str, cluster: str) -> None:
    executor = find_target(target).executor()
    with PortForward(0, lambda: executor.connect(Kind.CLUSTER, cluster, DASHBOARD_PORT)) as forward:
        print(forward.url, flush=True)
        with suppress(NodeagentError):
            for _ in executor.watch(Kind.CLUSTER, cluster):
                pass


if __name__ == "__main__":
    _serve(*sys.argv[1:])
