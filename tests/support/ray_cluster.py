"""A real Ray cluster with no agent: its nodes are on loopback addresses, and their GPUs are only numbers."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nodeagent.raynode import NO_METRICS_ENV, PATIENT_ENV, QUIET_ENV, start_command
from tests.support.waiting import until

# Ray would start a process for each CPU, most of which no test uses.
NO_PRESTART_ENV = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


@dataclass(frozen=True)
class RayNode:
    gpus: str = ""  # Its CUDA_VISIBLE_DEVICES.
    cpus: int = 16
    env: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    cwd: Path | None = None


@dataclass(frozen=True)
class RayCluster:
    address: str
    token: str

    @property
    def env(self):
        """What a driver needs."""
        return {**QUIET_ENV, "RAY_ADDRESS": self.address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}


@contextlib.contextmanager
def ray_cluster(*nodes, python=sys.executable):
    """The first node is the head, at 127.0.0.2; the next is at 127.0.0.3, and so on."""
    with socket.create_server(("", 0)) as first, socket.create_server(("", 0)) as second:
        port, client_port = first.getsockname()[1], second.getsockname()[1]
    cluster = RayCluster(f"127.0.0.2:{port}", secrets.token_hex(32))
    head = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}"]
    head += ["--include-dashboard=false", "--no-monitor"]
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Short, for the sockets in it.
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        for index, node in enumerate(nodes):
            role = [f"--address={cluster.address}"] if index else head
            scratch = folder / str(index)
            process = _start_node(node, f"127.0.0.{index + 2}", role, cluster, scratch, python)
            stack.callback(_stop_node, process)
            # One at a time: in Ray 2.52, nodes that start together on one host pick the same names for their sockets.
            until(partial(_is_up, process, scratch / "output"), timeout=180)
        yield cluster


def _start_node(node, address, role, cluster, scratch, python):
    scratch.mkdir()
    arguments = [
        *role,
        *("--block", f"--node-ip-address={address}", f"--temp-dir={scratch}", "--object-store-memory=300000000"),
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        *(f"--num-cpus={node.cpus}", f"--num-gpus={len(node.gpus.split(',')) if node.gpus else 0}", *node.arguments),
    ]
    env = {
        **os.environ,
        **cluster.env,
        **NO_METRICS_ENV,
        **NO_PRESTART_ENV,
        "CUDA_VISIBLE_DEVICES": node.gpus,
        "PYTHONUNBUFFERED": "1",
        "RAY_memory_monitor_refresh_ms": "0",
        **PATIENT_ENV,
        **node.env,
    }
    del env["RAY_ADDRESS"]
    with (scratch / "output").open("w") as output:
        return subprocess.Popen(
            start_command(python, scratch, arguments),
            env=env,
            cwd=node.cwd or scratch,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _is_up(process, output):
    assert process.poll() is None, output.read_text()
    return "block forever" in output.read_text()


def _stop_node(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # Workers end by themselves when their raylet has.
    process.wait()
