"""The arguments of a KubeRayExecutor, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nodeagent.backends.kuberay import rules
from nodeagent.backends.kuberay.rules import require
from nodeagent.raynode import MIN_RAY_VERSION

_OWN_IN_POD = ("containers", "volumes", "restartPolicy")
_OWN_IN_CONTAINER = ("name", "image", "command", "args", "env", "volumeMounts", "resources", "ports", "workingDir")


@dataclass(frozen=True)
class KubeRayWorkerGroup:
    """Identical worker pods. `labels` and `annotations` go on the pods."""

    group_name: str
    replicas: int = 1
    min_replicas: int | None = None  # Both default to `replicas`.
    max_replicas: int | None = None
    gpus_per_worker: int | None = None
    cpu_requests: str | int | float | None = None
    memory_requests: str | int | None = None
    cpu_limits: str | int | float | None = None
    memory_limits: str | int | None = None
    volumes: Sequence[Mapping[str, Any]] = ()
    volume_mounts: Sequence[Mapping[str, Any]] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rules.require_types(self)
        rules.require_dns_label("group_name", self.group_name)
        require(self.group_name != "headgroup", "group_name cannot be headgroup: that is KubeRay's name for the head")
        low, high = self._bounds
        message = f"{self.group_name} needs 0 <= min_replicas <= replicas <= max_replicas"
        require(0 <= low <= self.replicas <= high < 2**31, f"{message}, and has {low}, {self.replicas} and {high}")
        require((self.gpus_per_worker or 0) >= 0, "gpus_per_worker cannot be negative")
        for name in ("cpu", "memory"):
            given = {key: getattr(self, key) for key in (f"{name}_requests", f"{name}_limits")}
            amounts = [rules.amount(key, value) for key, value in given.items() if value is not None]
            require(amounts == sorted(amounts), f"{name}_requests of {self.group_name} is above its {name}_limits")
        rules.require_labels(self.labels)
        rules.require_keys("annotations", self.annotations)
        rules.require_json("a worker group's volumes", [self.volumes, self.volume_mounts])

    @property
    def _bounds(self) -> tuple[int, int]:
        low, high = (self.replicas if bound is None else bound for bound in (self.min_replicas, self.max_replicas))
        return low, high


@dataclass(frozen=True, kw_only=True)
class Settings:
    namespace: str = "default"
    ray_version: str = "2.61.0"  # The image's.
    image: str | None = None  # By default Ray's own for that version.
    head_cpu: str | int | float = "1"
    head_memory: str | int = "4Gi"
    worker_groups: Sequence[KubeRayWorkerGroup | Mapping[str, Any]] = ()
    env_vars: Mapping[str, str] = field(default_factory=dict, repr=False)  # People put tokens here.
    volumes: Sequence[Mapping[str, Any]] = ()
    volume_mounts: Sequence[Mapping[str, Any]] = ()
    reuse_volumes_in_worker_groups: bool = True  # As well as the groups' own.
    labels: Mapping[str, str] = field(default_factory=dict)  # For every resource and pod.
    ray_head_start_params: Mapping[str, str | int | bool] = field(default_factory=dict)
    ray_worker_start_params: Mapping[str, str | int | bool] = field(default_factory=dict)
    spec_kwargs: Mapping[str, Any] = field(default_factory=dict)  # For every pod's spec.
    container_kwargs: Mapping[str, Any] = field(default_factory=dict)  # For Ray's containers.
    kubeconfig: str | Path | None = None  # By default kubectl's, or else this pod's service account.
    context: str | None = None

    def __post_init__(self) -> None:
        rules.require_types(self)
        rules.require_dns_label("namespace", self.namespace)
        version = re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", self.ray_version)
        require(version, f"ray_version cannot be {self.ray_version!r:.80}", "three numbers, such as 2.61.0")
        require(re.fullmatch(r"\S+", self.ray_image), f"image cannot be {self.image!r:.80}")
        for name in ("head_cpu", "head_memory"):
            require(rules.amount(name, getattr(self, name)), f"{name} cannot be 0")
        rules.require_variables(self.env_vars)
        rules.require_labels(self.labels)
        rules.require_start_params([*self.ray_head_start_params, *self.ray_worker_start_params])
        for name in ("volumes", "volume_mounts", "spec_kwargs", "container_kwargs"):
            rules.require_json(name, getattr(self, name))
        for name, own in (("spec_kwargs", _OWN_IN_POD), ("container_kwargs", _OWN_IN_CONTAINER)):
            for key in getattr(self, name):
                require(key not in own, f"{name} cannot set {key}, which nodeagent sets")
        rules.require_volumes(self.volumes, self.volume_mounts)
        rules.require_unique("the group_name", (group.group_name for group in self.groups))
        for group in self.groups:
            rules.require_volumes(*self.volumes_of(group))

    @property
    def groups(self) -> list[KubeRayWorkerGroup]:
        return [each if isinstance(each, KubeRayWorkerGroup) else _group(each) for each in self.worker_groups]

    @property
    def ray_image(self) -> str:
        return self.image or f"rayproject/ray:{self.ray_version}"

    @property
    def has_tokens(self) -> bool:
        """KubeRay refuses token authentication for a Ray that lacks it."""
        return tuple(map(int, self.ray_version.split("."))) >= MIN_RAY_VERSION

    def volumes_of(self, group: KubeRayWorkerGroup) -> tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]:
        """Its volumes and its mounts. Its own replace shared ones of the same name, or at the same path."""
        reused = self.reuse_volumes_in_worker_groups
        return (
            _overlaid(self.volumes if reused else (), group.volumes, "name"),
            _overlaid(self.volume_mounts if reused else (), group.volume_mounts, "mountPath"),
        )


def _overlaid(shared: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    return [*(each for each in shared if all(each[key] != other.get(key) for other in own)), *own]


def _group(values: Mapping[str, Any]) -> KubeRayWorkerGroup:
    known = [each.name for each in fields(KubeRayWorkerGroup)]
    for key in values:
        require(key in known, f"a worker group has no setting {key!r:.80}", f"one of {', '.join(known)}")
    require("group_name" in values, "a worker group needs a group_name")
    return KubeRayWorkerGroup(**values)
