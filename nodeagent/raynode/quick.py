"""What `ray start` does for a job's cluster, without the waiting. It uses Ray's internals: see QUICK_VERSIONS.

`ray start` imports the whole of Ray's CLI, starts no raylet until the dashboard is up, and sleeps for a second or two
whenever it finds the head not quite ready. Like start.py, this runs by path under the job's Python.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams

_PATIENCE = 60  # Seconds. After that, Ray's own retries take over, and its own errors.
_PARAMETERS = {"port": "gcs_server_port", "address": "gcs_address", "dashboard-agent-grpc-port": "metrics_agent_port"}
_TEXTS = {"address", "dashboard-host", "node-ip-address", "node-name", "plasma-directory", "temp-dir"}
# A job is never told its cluster's client port. Whether there can be a dashboard, Ray finds out for itself.
_UNUSED = {"ray-client-server-port", "include-dashboard"}
# Where each of a raylet's agents says which port it took, by the parameter that tells it.
_PORT_FILES = {
    "dashboard_agent_listen_port": "DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "metrics_agent_port": "METRICS_AGENT_PORT_NAME",
    "metrics_export_port": "METRICS_EXPORT_PORT_NAME",
    "runtime_env_agent_port": "RUNTIME_ENV_AGENT_PORT_NAME",
}


class _Node(Node):  # type: ignore[misc]
    def start_log_monitor(self) -> None:
        """Nodes that share a host share their logs' folder, and a second monitor would repeat every line."""
        with suppress(FileExistsError):
            Path(self.get_session_dir_path(), "monitored").touch(exist_ok=False)
            super().start_log_monitor()

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        """A raylet that has these files joins at once, while its agents import. In Ray 2.52 it never waits."""
        for parameter, file in _PORT_FILES.items():
            if hasattr(ray._raylet, file):
                is_served = parameter == "runtime_env_agent_port" or not utils.get_dashboard_dependency_error()
                port = getattr(self._ray_params, parameter) if is_served else -1
                ray._raylet.persist_port(self.get_session_dir_path(), self.node_id, getattr(ray._raylet, file), port)
        super().start_raylet(*arguments, **options)
        nodes, own_id = self.get_gcs_client().get_all_node_info, ray.NodeID.from_hex(self.node_id)
        self._await_own(ray_constants.PROCESS_TYPE_RAYLET, lambda: own_id in nodes(timeout=_PATIENCE))

    def _await_own(self, process_type: str, is_ready: Callable[[], bool]) -> None:
        process = self.all_processes[process_type][0].process
        _await(lambda: process.poll() is not None or is_ready())


class _Head(_Node):
    def start_gcs_server(self) -> None:
        super().start_gcs_server()
        utils.get_dashboard_dependency_error()  # Slow the first time, and the server needs a moment too.
        address = self.node_ip_address, self._ray_params.gcs_server_port
        self._await_own(ray_constants.PROCESS_TYPE_GCS_SERVER, lambda: _is_listening(address))

    def start_api_server(self, **options: Any) -> None:
        if utils.get_dashboard_dependency_error():
            return  # All that it would do is to report that usage statistics are off.
        host, port = self._ray_params.dashboard_host, self._ray_params.dashboard_port

        def start_later(command: Sequence[str], *_: object, **__: object) -> SimpleNamespace:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, port), family=family) as listener:
                own = [sys.executable, str(Path(__file__).with_name("late_dashboard.py")), str(listener.fileno())]
                quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                process = subprocess.Popen([*own, *command[1:]], pass_fds=[listener.fileno()], **quiet)
            # Ray waits for this, and its state API and job client look here.
            key, address = ray_constants.DASHBOARD_ADDRESS, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self.get_gcs_client().internal_kv_put(
                key.encode(), address.encode(), True, ray_constants.KV_NAMESPACE_DASHBOARD
            )
            return SimpleNamespace(process=process)

        start_now, services.start_ray_process = services.start_ray_process, start_later
        try:
            super().start_api_server(**options)
        finally:
            services.start_ray_process = start_now


def load(arguments: Sequence[str]) -> Callable[[], None]:
    """`arguments` are those of `ray start`. What this returns starts the node's processes, and exits."""
    flags = dict(argument[2:].split("=", 1) for argument in arguments if "=" in argument)
    given = {
        _PARAMETERS.get(flag, flag.replace("-", "_")): value if flag in _TEXTS else int(value)
        for flag, value in flags.items()
        if flag not in _UNUSED
    }
    parameters = RayParams(**given, no_monitor="--no-monitor" in arguments)
    parameters.node_ip_address = services.resolve_ip_for_localhost(parameters.node_ip_address)
    if not (is_head := "--head" in arguments):
        utils.get_dashboard_dependency_error()  # While the head is not up anyway.

    def start() -> None:
        node = (_Head if is_head else _Node)(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
        utils.write_ray_address(node.gcs_address, node.get_temp_dir_path())
        os._exit(0)  # Taking the interpreter apart would only keep the job waiting.

    return start


def _await(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_listening(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True
