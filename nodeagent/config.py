"""The config file: `[defaults]` for the job flags, `[targets]`, and `[coordinator]` and `[agent]` for the daemons."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nodeagent.home import Home
from nodeagent.model import net, tables
from nodeagent.model.limits import Limits, Policy
from nodeagent.model.options import read_layer
from nodeagent.model.spec import validate_variables
from nodeagent.model.tables import read_values, reads
from nodeagent.textfile import read_toml

_DAY = 86_400.0


def _folder(value: Any) -> str:
    if not (path := Path(os.path.expanduser(tables.text(value)))).is_absolute():
        raise ValueError("an absolute path")
    return str(path)


def _gpu_list(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _port_range(value: Any) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,5})\s*-\s*(\d{1,5})\s*", str(value))
    if not found or not 1024 <= int(found[1]) <= int(found[2]) <= 65535:
        raise ValueError("a range such as 20000-29399")
    return int(found[1]), int(found[2])


def _account(value: Any) -> str:
    """The word "submitter", in any case; or a service account, in its own."""
    name = tables.text(value).strip()
    return "submitter" if name.lower() == "submitter" else name


def _env(value: Any) -> dict[str, str]:
    validate_variables(env := tables.variables(value))
    return env


def _labels(value: Any) -> dict[str, str]:
    labels = tables.variables(value)
    plain = all(
        re.fullmatch(r"[A-Za-z]\w{0,62}", k, re.ASCII) and v.isprintable() and len(v) < 256 for k, v in labels.items()
    )
    if not plain or len(labels) > 32:
        raise ValueError("at most 32 labels, with names such as rack or gpu_kind, and values under 256 characters")
    return labels


def _as_written(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class CoordinatorConfig:
    address: str | None = field(default=None, metadata=reads(net.host))  # By which others reach it. It turns TLS on.
    # Where no port is given, a free one is chosen at the first start, and kept.
    listen: str | None = field(default=None, metadata=reads(net.listen_endpoint))
    agent_listen: str | None = field(default=None, metadata=reads(net.listen_endpoint))
    http_listen: str | None = field(default=None, metadata=reads(net.listen_endpoint))
    output_root: str | None = field(default=None, metadata=reads(_folder))
    max_snapshot_size: int = field(default=1 << 30, metadata=reads(tables.size))
    max_jobs_per_user: int = field(default=10_000, metadata=reads(tables.whole_number(1, 1_000_000)))
    max_request_rate: int = field(default=100, metadata=reads(tables.whole_number(1, 1_000_000)))
    snapshot_budget: int = field(default=10 << 30, metadata=reads(tables.size))
    keep_log_ends: float = field(default=30 * _DAY, metadata=reads(tables.duration))
    min_free_disk: int = field(default=256 << 20, metadata=reads(tables.size))
    node_timeout: float = field(default=20.0, metadata=reads(tables.duration))
    tty_timeout: float = field(default=3600.0, metadata=reads(tables.duration))
    env: Mapping[str, str] = field(default_factory=dict, metadata=reads(_env))
    defaults: Mapping[str, Any] = field(default_factory=dict, metadata=reads(_as_written))
    limits: Policy = field(default_factory=Policy, metadata=reads(_as_written))


@dataclass(frozen=True)
class AgentConfig:
    name: str | None = field(default=None, metadata=reads(net.node_name))
    # Not 127.0.0.1, which Ray would replace with the host's outside address.
    address: str = field(default="127.0.0.2", metadata=reads(net.ip))
    listen: str | None = field(default=None, metadata=reads(net.listen_endpoint))
    metrics_listen: str | None = field(default=None, metadata=reads(net.listen_endpoint))
    coordinator: str | None = field(default=None, metadata=reads(net.endpoint))
    token_file: str | None = field(default=None, metadata=reads(_folder))
    cache_dir: str | None = field(default=None, metadata=reads(_folder))
    gpus: str | None = field(default=None, metadata=reads(_gpu_list))
    ports: tuple[int, int] | None = field(default=None, metadata=reads(_port_range))
    max_log_size: int = field(default=1 << 30, metadata=reads(tables.size))
    min_free_disk: int = field(default=1 << 30, metadata=reads(tables.size))
    kill_timeout: float = field(default=60.0, metadata=reads(tables.duration))
    keep_files: float = field(default=7 * _DAY, metadata=reads(tables.duration))
    cache_budget: int = field(default=100 << 30, metadata=reads(tables.size))
    keep_cache: float = field(default=30 * _DAY, metadata=reads(tables.duration))
    run_as: str | None = field(default=None, metadata=reads(_account))
    labels: Mapping[str, str] = field(default_factory=dict, metadata=reads(_labels))
    health_script: str | None = field(default=None, metadata=reads(_folder))
    health_interval: float = field(default=300.0, metadata=reads(tables.duration))
    gpu_timeout: float = field(default=10.0, metadata=reads(tables.duration))
    env: Mapping[str, str] = field(default_factory=dict, metadata=reads(_env))


@dataclass(frozen=True)
class _File:
    defaults: Any = field(metadata=reads(_as_written))
    coordinator: Any = field(metadata=reads(_as_written))
    agent: Any = field(metadata=reads(_as_written))
    targets: Any = field(metadata=reads(_as_written))


@dataclass(frozen=True)
class Config:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    coordinator: CoordinatorConfig = field(default_factory=CoordinatorConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    targets: object = field(default_factory=dict, repr=False)  # As written: each is checked when it is used.


def load_config(path: Path | None = None) -> Config:
    """The file at `path`, or else the user's own, which need not exist; and over that, the environment."""
    own = Home.current().config_file
    text, path = read_toml(path or own) if path or own.exists() else {}, path or own

    def where(table: str) -> Any:
        return lambda key: f"{key} under [{table}] in {path}"

    def table(kind: type, name: str) -> dict[str, Any]:
        prefix = f"NODEAGENT_{name.upper()}__"
        overrides = {k.removeprefix(prefix): _typed(v) for k, v in os.environ.items() if k.startswith(prefix) and v}
        stored = read_values(kind, file.get(name, {}), where(name))
        return stored | read_values(kind, overrides, lambda key: f"the variable {prefix}{key}")

    file = read_values(_File, text, lambda key: f"{key} in {path}")
    coordinator = table(CoordinatorConfig, "coordinator")
    coordinator["defaults"] = read_layer(coordinator.get("defaults", {}), where("coordinator.defaults"))
    coordinator["limits"] = _policy(coordinator.get("limits", {}), where)
    return Config(
        defaults=read_layer(file.get("defaults", {}), where("defaults")),
        coordinator=CoordinatorConfig(**coordinator),
        agent=AgentConfig(**table(AgentConfig, "agent")),
        targets=file.get("targets", {}),
    )


def _policy(table: object, where: Callable[[str], Callable[[str], str]]) -> Policy:
    """`[coordinator.limits]` is for everyone, and `[coordinator.limits.NAME]` changes it for one user."""
    users = {name: own for name, own in table.items() if isinstance(own, dict)} if isinstance(table, dict) else {}
    common = {key: value for key, value in table.items() if key not in users} if isinstance(table, dict) else table
    everyone = Limits(**read_values(Limits, common, where("coordinator.limits")))
    changes = {name: read_values(Limits, own, where(f"coordinator.limits.{name}")) for name, own in users.items()}
    return Policy(everyone, {name: replace(everyone, **own) for name, own in changes.items()})


def _typed(text: str) -> Any:
    """A variable is plain text, unless it is a TOML table or list."""
    if text.lstrip().startswith(("{", "[")):
        import tomllib

        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return text
