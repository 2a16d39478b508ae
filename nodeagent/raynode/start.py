"""`ray start`, without Ray's calls to the outside. Runs by path under the job's Python, which may be older than ours.

A head probes the metadata addresses of three clouds unless `~/ray_bootstrap_config.yaml` exists. That file must not go
into the user's home, so Ray's own processes get a HOME of their own. The raylet alone keeps the real one, because
workers inherit its environment. Should Ray ever start its raylet another way, workers get the wrong HOME, and still
nothing leaks.
"""

from __future__ import annotations

import fcntl
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# This file goes to pods alone, so it repeats the last of QUICK_VERSIONS, and the ports that quick.py names.
LAST_KNOWN_RAY = (2, 61)
# A raylet's two agents write each of these ports to a file.
AGENTS_PORTS = ("DASHBOARD_AGENT_LISTEN", "METRICS_AGENT", "METRICS_EXPORT", "RUNTIME_ENV_AGENT")


def use_private_home(home: Path) -> str:
    """Returns the real one."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = os.path.expanduser("~")
    os.environ["HOME"] = str(home)
    return real_home


def intercept_raylet(home: str, patience: float) -> None:
    popen = subprocess.Popen.__init__

    def popen_or_raylet(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        if is_raylet := isinstance(args, list) and os.path.basename(args[0]) == "raylet":
            options["env"] = {**(options.get("env") or os.environ), "HOME": home}
            args = with_own_runtime_envs(args)
        popen(self, args, *rest, **options)
        if is_raylet and (files := agents_port_files(args)):
            pause_for_agents(self, files, patience)

    subprocess.Popen.__init__ = popen_or_raylet  # type: ignore[method-assign]


def flags_of(command: Sequence[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in command if "=" in word)


def with_own_runtime_envs(command: list[str]) -> list[str]:
    """A node deletes a working_dir before it unpacks it, even while another node of the host runs workers in it.

    The first raylet of a host keeps Ray's folder, since programs may count on one path for all hosts.
    """
    flags = flags_of(command)
    shared, number = flags.get("--resource_dir"), Path(flags.get("--raylet_socket_name", "")).suffix  # raylet.1, ...
    if not (shared and number):
        return command
    Path(own := shared + number).mkdir(exist_ok=True)
    return [word.replace(shared, own) for word in command]


def agents_port_files(command: Sequence[str]) -> list[Path]:
    """Those that the raylet with this command waits for, as far as we know."""
    import ray

    with suppress(AttributeError, KeyError, ValueError):  # Ray 2.52 has none.
        if tuple(map(int, ray.__version__.split(".")[:2])) <= LAST_KNOWN_RAY:
            flags = flags_of(command)
            names = [getattr(ray._raylet, f"{port}_PORT_NAME") for port in AGENTS_PORTS]
            return [Path(flags["--session_dir"], ray._raylet.get_port_filename(flags["--node_id"], n)) for n in names]
    return []


def pause_for_agents(raylet: subprocess.Popen[bytes], files: Sequence[Path], patience: float) -> None:
    """A raylet aborts if its agents take 15 s to report their ports, as on a cold image, and no setting changes that.

    It does nothing else meanwhile, and it looks for their files before it looks at the clock. So it can be paused.
    """
    import psutil  # Ray has one of its own on the path.

    deadline = time.monotonic() + patience
    agents: list[psutil.Process] = []
    try:
        while not all(map(Path.exists, files)) and raylet.poll() is None and time.monotonic() < deadline:
            if len(agents) < 2:
                if len(agents := psutil.Process(raylet.pid).children()) >= 2:
                    raylet.send_signal(signal.SIGSTOP)
            elif any(agent.status() == psutil.STATUS_ZOMBIE for agent in agents):
                return
            time.sleep(0.02)
    except psutil.Error:
        pass  # The raylet has reaped an agent, and is about to say so.
    finally:
        raylet.send_signal(signal.SIGCONT)


def wait_for_head(address: str, patience: float) -> None:
    """All nodes start at once, so that their imports overlap. Ray's own retries would cost seconds."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + patience
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"the Ray head at {address} did not answer within {patience:.0f} s: {error}")
            time.sleep(0.05)


def wait_for_heads_raylet(address: str, patience: float) -> None:
    """Ray gives it 40 s, and a head starts its raylet only after its dashboard, which can take longer."""
    deadline = time.monotonic() + patience
    with suppress(Exception):  # These are Ray's internals. Without them, its own wait will have to do.
        import ray

        gcs = ray._raylet.GcsClient(address=address)
        while not gcs.get_all_node_info(timeout=10) and time.monotonic() < deadline:
            time.sleep(0.02)


def require_heads_versions(address: str) -> None:
    """Ray checks too, but too late: across some versions it first spends a minute on an error that names no cause."""
    try:
        import ray

        gcs = ray._raylet.GcsClient(address=address)
        head = json.loads(gcs.internal_kv_get(b"CLUSTER_METADATA", namespace=b"cluster", timeout=10))
        theirs, ours = (head["ray_version"], head["python_version"]), (ray.__version__, platform.python_version())
    except Exception:
        return  # These are Ray's internals. Whatever is wrong, `ray start` will meet it as well.
    if theirs != ours:
        sys.exit(
            "Version mismatch.\nThe head has Ray: {} Python: {}\nThis has Ray: {} Python: {}".format(*theirs, *ours)
        )


def take_turn(folder: str) -> None:
    """Nodes that share a host share a session folder, and two that start together pick the same socket names."""
    fcntl.flock(os.open(folder, os.O_DIRECTORY), fcntl.LOCK_EX)  # Until this process ends. Ray's do not inherit it.


def load(arguments: Sequence[str]) -> Any:
    """Does the imports, and returns the function that starts the node."""
    if "--quick" in arguments:
        import runpy

        arguments = [argument for argument in arguments if argument != "--quick"]
        try:
            return runpy.run_path(str(Path(__file__).with_name("quick.py")))["load"](arguments)
        except (ImportError, AttributeError, TypeError) as error:  # Such as a checkout of Ray on PYTHONPATH.
            print(f"this Ray is not the release that it claims to be, so it gets plain `ray start`: {error}")
    from ray.scripts.scripts import main as ray_main

    sys.argv = ["ray", "start", *arguments]
    return ray_main


def main(scratch: str, shared: str, patience: str, *arguments: str) -> None:
    intercept_raylet(use_private_home(Path(scratch) / "home"), float(patience))
    start = load(arguments)
    for argument in arguments:
        if argument.startswith("--address="):
            wait_for_head(address := argument.partition("=")[2], float(patience))
            require_heads_versions(address)
            wait_for_heads_raylet(address, float(patience))
    if shared:
        take_turn(shared)
    start()


if __name__ == "__main__":
    main(*sys.argv[1:])
