"""What Kubernetes and the operator would refuse.

The operator checks only after a resource has been made, and gives an invalid RayCluster no status at all. The pods of a
valid one may still be refused, again and again. So all that can be known here is refused here.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

from nodeagent.errors import RefusedError

Json = dict[str, Any]

ROOT = "/nodeagent"  # In every pod.
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_REFUSED_VARIABLES = {
    "RAY_REDIS_ADDRESS": "KubeRay refuses it without GCS fault tolerance",
    "RAY_enable_autoscaler_v2": "KubeRay refuses it without autoscaling",
    "RAY_AUTH_TOKEN": "each cluster gets a token of its own",
}
_REFUSED_START_PARAMS = {
    "labels": "KubeRay refuses it",
    "redis-username": "KubeRay refuses it",
    "dashboard-port": "the head's service expects the default",
    "dashboard-agent-listen-port": "the pods' probes expect the default",
    "port": "the head's service expects the default",
}


def require(condition: object, message: str, hint: str | None = None) -> None:
    if not condition:
        raise RefusedError(message, hint)


def require_types(settings: Any) -> None:
    """A dataclass's fields hold what their annotations say, since they often come from a TOML file."""
    for field in fields(settings):
        if not _fits(getattr(settings, field.name), field.type):
            wanted = field.type.__name__ if isinstance(field.type, type) else re.sub(r"\w+\.", "", str(field.type))
            raise RefusedError(f"{field.name} must be of type {wanted}")


def _fits(value: object, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is not None:
        if not isinstance(value, origin) or isinstance(value, str):
            return False
        if isinstance(value, Mapping):
            return all(isinstance(key, str) and _fits(item, parts[1]) for key, item in value.items())
        return all(_fits(item, parts[0]) for item in value)
    return kind is Any or (isinstance(value, kind) and isinstance(value, bool) == (kind is bool))


def require_json(what: str, value: object) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError(f"{what} must be plain data, as in a manifest: {error}") from None


def require_dns_label(what: str, name: object) -> None:
    rule = "up to 63 small letters, digits and -, with no - first or last"
    valid = isinstance(name, str) and re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name)
    require(valid, f"{what} cannot be {name!r:.80}: it is {rule}")


def require_unique(what: str, names: Iterable[object]) -> None:
    for name, count in Counter(map(str, names)).items():
        require(count == 1, f"{what} {name!r:.80} is given {count} times")


def amount(what: str, quantity: object) -> float:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([a-zA-Z]*)", str(quantity))
    if not match or match[2] not in _UNITS:
        raise RefusedError(f"{what} cannot be {quantity!r:.80}", "a Kubernetes quantity, such as 2, 500m or 16Gi")
    return float(match[1]) * _UNITS[match[2]]


def require_keys(what: str, keys: Iterable[str]) -> None:
    for key in keys:
        valid = re.fullmatch(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_WORD}", key, re.ASCII)
        require(valid, f"{key!r:.80} is not a valid Kubernetes key, in {what}")
        require(not key.startswith("nodeagent/"), f"{key} cannot be in {what}: that prefix is nodeagent's own")


def require_labels(labels: Mapping[str, str]) -> None:
    require_keys("labels", labels)
    for key, value in labels.items():
        rule = "up to 63 letters, digits and -_. with a letter or digit first and last"
        require(re.fullmatch(f"({_WORD})?", value, re.ASCII), f"the label {key} cannot be {value!r:.80}: it is {rule}")


def require_variables(names: Iterable[str]) -> None:
    for name in names:
        require(re.fullmatch(r"[A-Za-z_]\w{0,200}", name, re.ASCII), f"{name!r:.80} cannot name a variable")
        require(name not in _REFUSED_VARIABLES, f"{name} cannot be set: {_REFUSED_VARIABLES.get(name)}")


def require_start_params(names: Iterable[str]) -> None:
    for name in names:
        require(re.fullmatch(r"[a-z][-a-z0-9]*", name), f"{name!r:.80} is no option of `ray start`", "as in num-cpus")
        require(name not in _REFUSED_START_PARAMS, f"Ray cannot be given {name}: {_REFUSED_START_PARAMS.get(name)}")


def require_volumes(volumes: Iterable[Mapping[str, Any]], mounts: Iterable[Mapping[str, Any]]) -> None:
    names = [volume.get("name") for volume in volumes]
    for name in names:
        require_dns_label("a volume's name", name)
        require(not str(name).startswith("nodeagent"), f"a volume cannot be named {name}: that is nodeagent's own")
    require_unique("the volume", names)
    for mount in mounts:
        name, path = mount.get("name"), mount.get("mountPath")
        require(name in names, f"volume_mounts names {name!r:.80}, which is not in volumes")
        require(isinstance(path, str) and path.startswith("/"), f"the mount of {name} needs an absolute mountPath")
        require(not f"{os.path.normpath(str(path))}/".startswith(f"{ROOT}/"), f"{ROOT} is nodeagent's own in a pod")
    require_unique("the mountPath", (mount["mountPath"] for mount in mounts))
