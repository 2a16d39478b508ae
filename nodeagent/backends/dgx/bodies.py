"""What is sent to make a workload, and what the pods find on the PVC."""

import gzip
import io
import json
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nodeagent import raynode
from nodeagent.backends.dgx.settings import Settings
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import RefusedError

WORKLOADS = "/api/v1/workloads"
DISTRIBUTED, WORKSPACES = "distributed", "workspaces"
PREFIXES = {Kind.JOB: "na-job-", Kind.CLUSTER: "na-ray-"}
FOLDER_VARIABLE = "NODEAGENT_RUN_DIR"  # Its value is unique, and so also tells whose workload holds a name.
TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
MAX_NAME = 63 - len("na-job--worker-9999")  # A pod's hostname must hold its rank.
GRACE = 30
_ONE_TRY = {"backoffLimit": 0, "restartPolicy": "Never"}  # By default, a failed workload runs six more times.
# What a mover needs of `custom_spec` to start wherever the job can, and to write as the same user.
_FOR_MOVERS = ("security", "imagePullSecrets", "nodePools", "tolerations")
# Without docstrings and comments the program fits one mover's arguments, which saves every start a round of pods.
_PROSE = re.compile(rb'^ *""".*?"""$|(?:^|  ) *# [^\n]*', re.MULTILINE | re.DOTALL)


def workload_name(kind: Kind, name: str) -> str:
    if len(name) > MAX_NAME:
        raise RefusedError(f"the name {name} has {len(name)} characters, and DGX Cloud allows {MAX_NAME}")
    return PREFIXES[kind] + name


def distributed(settings: Settings, work: Work, folder: str, secrets: Mapping[str, str]) -> dict[str, Any]:
    master, workers = _layout(settings)
    env = {**settings.env_vars, **work.env, **secrets, FOLDER_VARIABLE: folder}
    pod_ip = {"name": "NODEAGENT_POD_IP", "podFieldRef": {"path": "status.podIP"}}
    cpus = {"cpuCoreRequest": settings.cpus_per_node} if settings.cpus_per_node else {}
    spec = {
        **_container(settings, settings.container_image, f'cd "${FOLDER_VARIABLE}" && exec python3 -B -m pod'),
        "environmentVariables": [*_variables(env), pod_ip],
        "compute": {"gpuDevicesRequest": settings.gpus_per_node, "largeShmRequest": True, **cpus},
        "distributedFramework": "PyTorch",
        "numWorkers": workers,
        "cleanPodPolicy": "None",  # The head's log holds the exit code.
        "terminationGracePeriodSeconds": GRACE + 15,
    }
    body = {"name": workload_name(work.kind, work.name), "spec": _merged(spec, settings.custom_spec)}
    return body | ({"masterSpecSameAsWorker": True} if master else {})


def workspace(settings: Settings, name: str, script: str, folder: str) -> dict[str, Any]:
    """A short-lived pod that runs `script`, which finds `folder` in $FOLDER."""
    spec = {
        **_container(settings, settings.mover_image or settings.container_image, script),
        "environmentVariables": _variables({"FOLDER": folder}),
        "autoDeletionTimeAfterCompletionSeconds": 600,  # Should this process be killed before it deletes it.
        **{key: value for key, value in settings.custom_spec.items() if key in _FOR_MOVERS},
    }
    return {"name": name, "spec": spec}


def variables_of(spec: Mapping[str, Any]) -> dict[str, str]:
    entries = spec.get("environmentVariables") or []
    return {entry["name"]: entry["value"].replace("$$", "$") for entry in entries if entry.get("value")}


def program(settings: Settings, work: Work, folder: str) -> dict[str, bytes]:
    """The pods' program and its plan, by folder. One tarball would overfill a mover. They hold no secret."""
    master, workers = _layout(settings)
    flags = ["--disable-usage-stats", f"--num-gpus={settings.gpus_per_node}"]
    flags += ["--min-worker-port=0", "--max-worker-port=0"]
    flags += [f"--num-cpus={max(round(settings.cpus_per_node), 1)}"] if settings.cpus_per_node else []
    plan = {
        "master": master,
        "workers": workers,
        "prepare": work.prepare,
        "script": work.script if work.kind is Kind.JOB else None,
        "ray_flags": flags,
        "env": {**raynode.QUIET_ENV, **raynode.PATIENT_ENV, "RAY_AUTH_MODE": "token"},
        "minimal_env": dict(raynode.NO_METRICS_ENV),
        "given": [*settings.env_vars, *work.env, *work.secrets],
        "start_timeout": settings.start_timeout,
        "time_limit": work.time_limit,
        "grace": GRACE,
    }
    paths = sorted(Path(__file__).with_name("pod").glob("*.py"))
    files = {f"pod/{path.name}": _PROSE.sub(b"", path.read_bytes()) for path in paths}
    return {
        folder: tarball({**files, "plan.json": json.dumps(plan).encode()}),
        f"{folder}/raynode": tarball({"start.py": Path(raynode.__file__).with_name("start.py").read_bytes()}),
    }


def tarball(files: Mapping[str, bytes], mode: int = 0o644) -> bytes:
    result = io.BytesIO()
    with tarfile.open(fileobj=result, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), mode
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(result.getvalue(), mtime=0)


def _layout(settings: Settings) -> tuple[bool, int]:
    """Whether there is a master pod, and how many workers. The API wants at least one of those."""
    master = settings.master_pod and settings.nodes > 1
    return master, settings.nodes - master


def _container(settings: Settings, image: str, script: str) -> dict[str, Any]:
    """The server splits `args` into words by undocumented rules, so scripts hold no single quote and no user's text."""
    storage = {"pvc": [dict(pvc) for pvc in settings.pvcs]}
    return {"image": image, "command": "sh -c", "args": f"'{script}'", "storage": storage, **_ONE_TRY}


def _variables(env: Mapping[str, str]) -> list[dict[str, Any]]:
    """Kubernetes would replace $(NAME) in a value, and turn $$ into $."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in env.items()]


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, Mapping):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    return [*ours, *theirs] if isinstance(ours, list) and isinstance(theirs, list) else theirs
