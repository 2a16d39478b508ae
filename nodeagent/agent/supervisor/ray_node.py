"""This node's part of a job's private Ray cluster: its bundles' GPUs, CPUs and memory, and no more."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nodeagent import raynode
from nodeagent.agent.assignment import Assignment
from nodeagent.agent.shared_memory import object_store
from nodeagent.doctor import shm
from nodeagent.errors import RefusedError

# Ray's defaults for these are fixed, or chosen without a lock. Its workers bind port 0, which cannot collide.
_NODE_PORTS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
)
_HEAD_PORTS = ("port", "dashboard-port", "ray-client-server-port")
_HEAD_PORT_VARIABLES = ("DASHBOARD_METRIC_PORT", "AUTOSCALER_METRIC_PORT")

VITAL_PROCESSES = ("gcs_server", "raylet")

_PROBE = """
import importlib.metadata, importlib.util, platform
try:
    ray = importlib.metadata.version("ray")
except importlib.metadata.PackageNotFoundError:
    ray = "none"
has = lambda *modules: all(map(importlib.util.find_spec, modules))
print(ray, platform.python_version(), has("aiohttp_cors", "opencensus"), has("grpc"))
"""


@dataclass(frozen=True)
class InstalledRay:
    python: str
    versions: str  # All nodes must share them.
    has_dashboard: bool
    has_client_server: bool
    starts_quickly: bool = False


def inspect(python: str, env: Mapping[str, str]) -> InstalledRay:
    probe = subprocess.run([python, "-c", _PROBE], env=env, cwd="/", capture_output=True, text=True, errors="replace")
    if probe.returncode != 0:
        raise RefusedError(f"{python} cannot say which Ray it has: {probe.stderr.strip()[-500:]}")
    ray, version, has_dashboard, has_grpc = probe.stdout.split()[-4:]
    oldest = ".".join(map(str, raynode.MIN_RAY_VERSION))
    hint = f"add 'ray[default]>={oldest}' to the job's dependencies"
    if ray == "none":
        raise RefusedError("--ray needs Ray in the job's venv, and it has none", hint)
    if (release := tuple(map(int, re.findall(r"\d+", ray)[:2]))) < raynode.MIN_RAY_VERSION:
        raise RefusedError(f"the venv's Ray {ray} is too old: token authentication came with {oldest}", hint)
    quick = release in raynode.QUICK_VERSIONS and "RAY_START_HOOK" not in env  # Only Ray's command calls the hook.
    return InstalledRay(python, f"Ray {ray} on Python {version}", has_dashboard == "True", has_grpc == "True", quick)


def dashboard_port(ray: InstalledRay, head_ports: Sequence[int]) -> int | None:
    return head_ports[_HEAD_PORTS.index("dashboard-port")] if ray.has_dashboard else None


def explain(output: str, head: str) -> tuple[str, str | None]:
    """Why `ray start` failed, and what to try, where its output shows a known cause."""
    if len(found := re.findall(r"Ray: (\S+)\s+Python: (\S+)", output)) >= 2:
        theirs, ours = (f"Ray {ray} on Python {python}" for ray, python in found[-2:])
        return f"the head at {head} runs {theirs}, and the job's venv has {ours}", "pin the head's versions"
    if re.search(r"AuthenticationError|Unauthenticated|InvalidAuthToken", output):
        return f"the head at {head} did not accept the token", "export RAY_AUTH_TOKEN with the head's token"
    if raynode.NO_ANSWER in output:
        return f"no Ray head answers at {head}", None
    return "Ray did not come up", None


def port_count(is_head: bool) -> int:
    return len(_NODE_PORTS) + (len(_HEAD_PORTS) + len(_HEAD_PORT_VARIABLES) if is_head else 0)


def cluster_variables(assignment: Assignment, ray: InstalledRay, head: str) -> dict[str, str]:
    """For Ray's own processes and for the driver, whose plain `ray.init()` then finds this cluster."""
    launch = assignment.launch
    token = launch.ray_token or launch.secrets.get("RAY_AUTH_TOKEN")  # Ours, or an outside head's.
    return {
        **raynode.QUIET_ENV,
        **({} if ray.has_dashboard else raynode.NO_METRICS_ENV),
        "RAY_ADDRESS": head,
        "RAY_AUTH_MODE": "token" if token else "disabled",
        **({"RAY_AUTH_TOKEN": token} if token else {}),
    }


def start_variables(assignment: Assignment, ports: Sequence[int]) -> dict[str, str]:
    """Defaults, which a job can override."""
    # The memory monitor watches the whole host, and would kill for other jobs' use.
    env = {**raynode.PATIENT_ENV, "RAY_memory_monitor_refresh_ms": "0"}
    if assignment.launch.is_head:
        env |= {name: str(port) for name, port in zip(_HEAD_PORT_VARIABLES, reversed(ports), strict=False)}
    if assignment.node.simulated:  # Ray would start a worker ahead for each made-up CPU.
        env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    return env


def start_command(assignment: Assignment, ray: InstalledRay, head: str, ports: Sequence[int]) -> list[str]:
    launch, node = assignment.launch, assignment.node
    millicpus = sum(bundle.millicpus for bundle in launch.bundles)
    memory = sum(bundle.memory_bytes for bundle in launch.bundles)
    store = object_store(launch, node, shm.free_bytes())
    flags: dict[str, object] = {
        "node-ip-address": node.address,
        "node-name": node.name,
        "num-gpus": len(launch.gpus),
        "num-cpus": max(round(millicpus / 1000), 1),
        "memory": max(memory - store.size, memory // 2),
        "object-store-memory": store.size,
        "min-worker-port": 0,
        "max-worker-port": 0,
    }
    if store.on_disk:
        flags["plasma-directory"] = assignment.workspace.scratch
    if launch.is_head:
        flags |= dict(zip(_HEAD_PORTS + _NODE_PORTS, ports, strict=False))
        flags |= {"temp-dir": raynode.ray_temp_dir(assignment.attempt_id)}
        flags |= {"dashboard-host": node.address}
        # Unasked, Ray starts the dashboard if it can, and goes on if that fails. Only a lasting cluster needs it.
        if launch.spec.cluster or not ray.has_dashboard:
            flags["include-dashboard"] = ray.has_dashboard
        if not ray.has_client_server:  # It refuses the flag.
            del flags["ray-client-server-port"]
    else:
        flags |= dict(zip(_NODE_PORTS, ports, strict=True)) | {"address": head}
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    role = ["--head", "--no-monitor"] if launch.is_head else []  # The monitor is the autoscaler.
    if ray.starts_quickly and not launch.spec.cluster:  # A lasting one is not ready until its dashboard is.
        role.append("--quick")
    # Our own head may still be importing from a slow disk. Someone else's is either up or not.
    patience = 10 if launch.spec.outside_head else 300
    scratch, shared = assignment.workspace.scratch, raynode.ray_temp_dir(assignment.attempt_id)
    return raynode.start_command(ray.python, scratch, role + arguments, shared=shared, patience=patience)
