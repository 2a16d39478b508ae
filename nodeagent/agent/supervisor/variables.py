"""The environment variables of a job's processes. Nothing gets in that is not named here."""

import os
import time
from collections.abc import Mapping, Sequence

from nodeagent.agent.assignment import OWNER_VARIABLE, Assignment
from nodeagent.agent.supervisor import endpoints, torchrun
from nodeagent.home import user_name
from nodeagent.model.attempt import Bundle, Endpoint, Order
from nodeagent.venvs.cache import Venv

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def for_group(assignment: Assignment, group: int, venv: Venv, own: Mapping[str, str]) -> dict[str, str]:
    """A group's variables before the set-up script, with `own` over the job's. Each part overrides those before it."""
    launch, node = assignment.launch, assignment.node
    env = {
        "HOME": os.path.expanduser("~"),
        "USER": user_name(),
        "LOGNAME": user_name(),
        "SHELL": os.environ["SHELL"] if node.tenant else "/bin/bash",
        "LANG": "C.UTF-8",
        "PATH": _SYSTEM_PATH,
        "PYTHONUNBUFFERED": "1",
        "VLLM_HOST_IP": node.address,
        **torchrun.patience(launch.spec.grace),
        # Like torchrun: otherwise each of a node's workers starts a thread for every core.
        **({"OMP_NUM_THREADS": "1"} if sum(bundle.workers for bundle in launch.bundles) > 1 else {}),
        **venv.env,
        **launch.fleet_env,
        **node.env,
        **launch.spec.env,
        **own,
        **launch.secrets,
    }
    env["PATH"] = os.pathsep.join([*venv.path, env["PATH"]])
    if (ours := venv.env.get("PYTHONPATH")) and env["PYTHONPATH"] != ours:
        env["PYTHONPATH"] = os.pathsep.join([ours, env["PYTHONPATH"]])
    return env | {
        "NODEAGENT_JOB_ID": launch.job_id,
        "NODEAGENT_ATTEMPT": str(launch.attempt),
        "NODEAGENT_NODE": node.name,
        "NODEAGENT_NUM_NODES": str(launch.span(group).nodes),
        "NODEAGENT_GROUP": launch.spec.groups[group].name,
        "NODEAGENT_CACHE_DIR": str(node.job_cache(venv.key)),
        "NODEAGENT_CODE_DIR": str(assignment.code),
        "NODEAGENT_OUTPUT_DIR": str(assignment.output_dir),
        "NODEAGENT_SCRATCH_DIR": str(assignment.workspace.scratch),
        "NODEAGENT_PROGRESS_FILE": str(assignment.workspace.progress),
        "NODEAGENT_VENV_CACHE": str(node.venv_cache),
        **{f"NODEAGENT_LABEL_{name.upper()}": value for name, value in node.labels.items()},
        **({"NODEAGENT_SIMULATED": "1"} if node.simulated else {}),
        **pinned(assignment, launch.bundles),
    }


def pinned(assignment: Assignment, bundles: Sequence[Bundle]) -> dict[str, str]:
    """Applied again after the set-up script, which must not widen what a job sees."""
    gpus = sorted({pair for bundle in bundles for pair in zip(bundle.gpus, bundle.gpu_uuids, strict=True)})
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(index) for index, _ in gpus),
        "NODEAGENT_GPU_UUIDS": ",".join(uuid for _, uuid in gpus),
        OWNER_VARIABLE: assignment.attempt_id,
    }


def deadline(time_limit: float | None) -> dict[str, str]:
    """For workers that start now. Ray's daemons, and so its actors, get it earlier, and are told a little too early."""
    return {} if time_limit is None else {"NODEAGENT_DEADLINE": str(int(time.time() + time_limit))}


def for_rank(assignment: Assignment, bundle: Bundle, rank: int, order: Order, own: Endpoint | None) -> dict[str, str]:
    """torchrun's variables for a worker, and the PET_ ones that a bare `torchrun` takes its own flags from."""
    span = assignment.launch.span(bundle.group)
    index, address, port = bundle.index - span.first_bundle, order.master_address, order.master_port
    if order.addresses:
        address, port = order.addresses[bundle.group].address, order.addresses[bundle.group].master_port
    assert address is not None and port is not None
    numbers = {
        "RANK": rank - span.first_rank,
        "WORLD_SIZE": span.workers,
        "LOCAL_RANK": rank - bundle.first_rank,
        "LOCAL_WORLD_SIZE": bundle.workers,
        "NODE_RANK": index,
        "GROUP_RANK": index,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_NNODES": span.bundles,
        "PET_NODE_RANK": index,
        "PET_NPROC_PER_NODE": max(len(bundle.gpus), 1),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
        **endpoints.variables(assignment.launch, order.addresses, own),
    }
    return {name: str(value) for name, value in numbers.items()} | pinned(assignment, [bundle])
