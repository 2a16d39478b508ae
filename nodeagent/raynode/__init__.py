"""Starts one Ray node that keeps to itself. Standard library only: Ray is imported by the started process alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path

MIN_RAY_VERSION = (2, 52)  # The first with token authentication.
# Those whose internals quick.py has been run against. LAST_KNOWN_RAY in start.py moves with it.
QUICK_VERSIONS = {(2, minor) for minor in range(52, 62)}
NO_ANSWER = "did not answer"

# For the node and for every driver that attaches to it.
QUIET_ENV: Mapping[str, str] = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # Ray sends one "disabled" report regardless.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or a driver under `uv run` has Ray build an environment per worker.
}
# Ray allows its own processes 30 to 60 s to start, which a busy host, a slow disk or a cold image overruns.
PATIENT_ENV: Mapping[str, str] = {
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "180",
    "RAY_raylet_start_wait_time_s": "180",
    "RAY_agent_register_timeout_ms": "180000",
}
# For a minimal Ray, which has no metrics agent, and would fill the driver's log with its failure to reach one.
NO_METRICS_ENV: Mapping[str, str] = {"RAY_enable_metrics_collection": "0", "RAY_enable_ray_event": "0"}


def ray_temp_dir(attempt_id: str) -> Path:
    """The same on every node, as Ray demands, and short: its sockets' paths must fit in 107 bytes."""
    return Path(f"/tmp/na-{attempt_id[:12]}")


def start_command(
    python: str | Path, scratch: Path, arguments: Sequence[str], *, shared: Path | None = None, patience: float = 300
) -> list[str]:
    """The command for `ray start ARGUMENTS` under `python`. `scratch` is a private folder that outlasts the node.

    Run it with QUIET_ENV, and give it a `--node-ip-address` other than 127.0.0.1, which Ray would replace. Nodes with
    the same `shared` folder start in turn. With `--address=`, it waits `patience` seconds for the head, and then exits
    saying NO_ANSWER. With `--quick`, which is ours and only for QUICK_VERSIONS, quick.py stands in for Ray's command.
    """
    own = (python, Path(__file__).with_name("start.py"), scratch, shared or "", patience)
    return [*map(str, own), "--disable-usage-stats", *arguments]
