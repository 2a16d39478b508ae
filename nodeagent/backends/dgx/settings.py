"""The arguments of a DGXCloudExecutor, and their checks."""

import ipaddress
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from nodeagent.errors import RefusedError
from nodeagent.model.tables import closest, cpu_count, reads, switch, text, whole_number

_PVC_KEYS = ("claimName", "path", "existingPvc", "readOnly", "name", "ephemeral", "claimInfo", "dataSharing")
_OWN_IN_SPEC = ("command", "args", "numWorkers", "distributedFramework")


def origin(value: Any) -> str:
    """A URL without its API's path, which NeMo-Run's users are used to giving."""
    try:
        url = urlsplit(text(value).strip())
        host, _ = url.hostname, url.port
        is_safe = url.scheme == "https" or (
            url.scheme == "http" and (host == "localhost" or ipaddress.ip_address(host or "").is_loopback)
        )
    except ValueError:
        host, is_safe = None, False
    if not (is_safe and host) or url.username is not None or url.query or url.fragment:
        raise ValueError("an https URL with no user or query, such as https://NAME.run.ai")
    return re.sub(r"(/api/v[12])?/*$", "", url.geturl(), count=1)


def _word(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\S+", value.strip()):
        raise ValueError("text with no spaces")
    return value.strip()


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError("a number of seconds above 0")
    return value


def _path(value: Any) -> str:
    path = PurePosixPath(text(value))
    if not path.is_absolute() or ".." in path.parts:
        raise ValueError("an absolute path with no ..")
    return str(path)


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("a table")
    return dict(value)


def _variables(value: Any) -> dict[str, str]:
    if not all(str(name).isidentifier() and isinstance(each, str | int) for name, each in _table(value).items()):
        raise ValueError("a table of variables' names and their text")
    return {name: str(each) for name, each in value.items()}


def _spec(value: Any) -> dict[str, Any]:
    """Whatever has another shape than ours would replace it, and leave the pods unable to start."""
    table = _table(value)
    try:
        spec = dict(json.loads(json.dumps(table, allow_nan=False)))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("a table of text, numbers, lists and tables") from None
    for key in spec.keys() & _OWN_IN_SPEC:
        raise RefusedError(f"custom_spec cannot set {key}, which nodeagent sets")
    for key in ("compute", "storage"):
        if not isinstance(spec.get(key, {}), dict):
            raise RefusedError(f"{key} in custom_spec must be a table")
    if not isinstance(spec.get("storage", {}).get("pvc", []), list):
        raise RefusedError("storage.pvc in custom_spec must be a list", "name the PVC in pvcs")
    if not isinstance(entries := spec.get("environmentVariables", []), list) or not all(map(_is_variable, entries)):
        needs = 'a list of {name = "NAME", value = "TEXT"}, or with a secret for the value'
        raise RefusedError(f"environmentVariables in custom_spec must be {needs}", "env_vars, for plain text")
    return spec


def _is_variable(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and isinstance(entry.get("value", ""), str)


def _pvcs(value: Any) -> tuple[dict[str, Any], ...]:
    needs = 'a list of at least one {claimName = "NAME", path = "/PATH"}'
    if not (value and isinstance(value, list | tuple) and all(isinstance(pvc, Mapping) for pvc in value)):
        raise ValueError(needs)
    for pvc in value:
        for key in pvc.keys() - _PVC_KEYS:
            raise RefusedError(f"{key!r:.80} is not a setting of a PVC", closest(str(key), _PVC_KEYS))
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,62}", str(pvc.get("claimName", ""))) or "path" not in pvc:
            raise ValueError(needs)
    # The API's own default would answer a misspelt name with a new, empty claim.
    return tuple({"existingPvc": "claimInfo" not in pvc, **pvc, "path": _path(pvc["path"])} for pvc in value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    base_url: str = field(metadata=reads(origin))
    client_id: str = field(metadata=reads(_word))
    client_secret: str = field(repr=False, metadata=reads(_word))
    project_name: str = field(metadata=reads(_word))
    container_image: str = field(metadata=reads(_word))
    pvcs: Sequence[Mapping[str, Any]] = field(metadata=reads(_pvcs))
    nodes: int = field(default=1, metadata=reads(whole_number(1, 10_000)))
    gpus_per_node: int = field(default=0, metadata=reads(whole_number(0, 1024)))
    cpus_per_node: float | None = field(default=None, metadata=reads(cpu_count))
    env_vars: Mapping[str, str] = field(default_factory=dict, repr=False, metadata=reads(_variables))
    custom_spec: Mapping[str, Any] = field(default_factory=dict, repr=False, metadata=reads(_spec))
    pvc_dir: str | None = field(default=None, metadata=reads(_path))
    master_pod: bool = field(default=True, metadata=reads(switch))
    launched_from_cluster: bool = field(default=False, metadata=reads(switch))
    cluster_url: str | None = field(default=None, metadata=reads(origin))
    ca_file: str | None = field(default=None, metadata=reads(text))
    mover_image: str | None = field(default=None, metadata=reads(_word))
    max_args_chars: int = field(default=9500, metadata=reads(whole_number(1000, 120_000)))
    request_timeout: float = field(default=30, metadata=reads(_seconds))
    retry_time: float = field(default=300, metadata=reads(_seconds))
    poll_interval: float = field(default=3, metadata=reads(_seconds))
    mover_timeout: float = field(default=900, metadata=reads(_seconds))
    start_timeout: float = field(default=3600, metadata=reads(_seconds))

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is None and each.default is None:
                continue
            try:
                object.__setattr__(self, each.name, each.metadata["reader"](value))
            except ValueError as error:
                # A URL may hold a password.
                shown = f", not {value!r:.80}" if each.repr and not each.name.endswith("_url") else ""
                raise RefusedError(f"DGXCloudExecutor's {each.name} must be {error}{shown}") from None
        self.on_pvc(self.root)

    @property
    def root(self) -> str:
        """The folder on the PVC that holds one folder for each run."""
        return self.pvc_dir or str(PurePosixPath(self.pvcs[0]["path"], "nodeagent"))

    def on_pvc(self, path: str) -> PurePosixPath:
        """Refuses a path at which a file would not outlive the pod that wrote it."""
        place = PurePosixPath(path)
        mounts = [pvc["path"] for pvc in self.pvcs if not (pvc.get("readOnly") or pvc.get("ephemeral"))]
        if ".." in place.parts or not any(map(place.is_relative_to, mounts)):
            hint = f"a path under {' or '.join(mounts)}" if mounts else "add one to pvcs"
            raise RefusedError(f"{path} is not on a writable, lasting PVC", hint)
        return place
