"""A Kubernetes with KubeRay for the executor to meet: a real control plane, and stand-ins that really run the pods."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from nodeagent.backends.kuberay import KubeRayExecutor
from tests.backends.kuberay.control_plane import NAMESPACE, ControlPlane, control_plane
from tests.backends.kuberay.kubelet import Kubelet
from tests.backends.kuberay.operator import Operator
from tests.support import wheels


@dataclass
class World:
    api: ControlPlane
    operator: Operator
    kubelet: Kubelet

    def arguments(self, nodes=2, gpus_per_node=1, **overrides):
        """For a user who has the Role in docs/kuberay.md, and no more."""
        group = {"group_name": "gpus", "replicas": nodes, "gpus_per_worker": gpus_per_node, "cpu_limits": "4"}
        access = {"namespace": NAMESPACE, "kubeconfig": str(self.api.kubeconfig("user"))}
        return {**access, "ray_version": wheels.RAY, "worker_groups": [group], **overrides}

    def executor(self, **arguments):
        return KubeRayExecutor(**self.arguments(**arguments))

    def target_toml(self, name, **arguments):
        return f"[targets]\n{name} = {_toml({'kind': 'kuberay', **self.arguments(**arguments)})}\n"


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@contextmanager
def world(folder, python):
    """`python` stands in for the image: its folder is first on the pods' PATH."""
    if os.geteuid() != 0:
        pytest.skip("only root can give pods their mounts")
    folder = Path(folder)
    (folder / "home").mkdir(parents=True)
    image_env = {name: value for name, value in os.environ.items() if name.startswith(("UV_", "PIP_", "LANG"))}
    image_env |= {"PATH": f"{Path(python).parent}:{os.defpath}", "HOME": str(folder / "home")}
    image_env["RAY_memory_monitor_refresh_ms"] = "0"  # It would judge by the whole machine.
    image_env["RAY_enable_worker_prestart"] = image_env["RAY_prestart_worker_first_driver"] = "0"  # CPUs are made up.
    with control_plane(folder) as api, Kubelet(api, folder / "pods", image_env) as kubelet, Operator(api) as operator:
        yield World(api, operator, kubelet)
