"""The `[targets.NAME]` tables of the user's config: a kind, and the arguments of that kind's executor."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from nodeagent.backends.executor import MASK, Executor
from nodeagent.config import load_config
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.home import Home
from nodeagent.model.options import read_layer
from nodeagent.model.tables import closest
from nodeagent.textfile import read_text

_EXECUTORS = {"fleet": "FleetExecutor", "kuberay": "KubeRayExecutor", "dgx": "DGXCloudExecutor"}
_SECRETS = {"dgx": ("client_secret",)}
_FILES = ("kubeconfig", "ca_file")
_WRITTEN_AS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    path: Path
    table: Mapping[str, Any] = field(repr=False)

    def where(self, key: str) -> str:
        return f"{key} under [targets.{self.name}] in {self.path}"

    def job_flags(self) -> dict[str, Any]:
        """A fleet's."""
        return read_layer(self.table, self.where)

    def executor(self, *, with_secrets: bool = True) -> Executor:
        """Without secrets it can only plan."""
        make: Callable[..., Executor] = getattr(import_module("nodeagent"), _EXECUTORS[self.kind])
        if self.kind == "fleet":
            return make(**self.job_flags())
        table = dict(self.table)
        for key in _SECRETS.get(self.kind, ()):
            given = {name: table.pop(name) for name in (key, f"{key}_env", f"{key}_file") if name in table}
            if len(given) != 1:
                raise RefusedError(f"{self.where(key)} must come from exactly one of {key}_env and {key}_file")
            table[key] = self._secret(*given.popitem()) if with_secrets else MASK
        for key in _FILES:
            if isinstance(table.get(key), str):
                table[key] = str(self._beside(table[key]))
        executor: Executor = _build(make, table, self.where)
        return executor

    def _beside(self, path: str) -> Path:
        return self.path.parent / os.path.expanduser(path)

    def _secret(self, key: str, value: object) -> str:
        # What is written there is not shown: it may be the secret itself, under the wrong key.
        secret = _fit(value, str, key, self.where)
        if key.endswith("_env"):
            if not (secret := os.environ.get(secret.strip(), "").strip()):
                raise RefusedError(f"{self.where(key)} names a variable that this shell has not set")
        elif key.endswith("_file"):
            path = self._beside(secret)
            if not (os.path.exists(path) and (secret := read_text(path).strip())):
                raise RefusedError(f"{self.where(key)} names a file that is missing or empty")
        return str(secret)


def find_target(name: str) -> Target:
    path, targets = Home.current().config_file, load_config().targets
    if not isinstance(targets, Mapping) or not all(isinstance(table, Mapping) for table in targets.values()):
        raise RefusedError(f"targets in {path} must hold only tables, each headed [targets.NAME]")
    spellings = [name] if name in targets else [each for each in targets if _key(each) == _key(name)]
    if len(spellings) != 1:
        hint = closest(name, targets) if targets else f"add [targets.{name:.80}] there, with a kind"
        raise NotFoundError(f"there is no target {name!r:.80} in {path}", hint)
    written = targets[spellings[0]]
    table = {_key(key): value for key, value in written.items()}
    target = Target(spellings[0], _key(str(table.get("kind"))), path, {k: v for k, v in table.items() if k != "kind"})
    if len(table) < len(written):
        raise RefusedError(f"{target.where(max(table, key=list(map(_key, written)).count))} is set twice")
    if target.kind not in _EXECUTORS:
        raise RefusedError(f"{target.where('kind')} must be one of {', '.join(_EXECUTORS)}")
    return target


def _key(written: str) -> str:
    return written.strip().lower().replace("-", "_")


def _build(make: Callable[..., Any], table: Mapping[str, Any], where: Callable[[str], str]) -> Any:
    parameters = inspect.signature(make).parameters
    types = get_type_hints(make if is_dataclass(make) else make.__init__)
    table = {_key(key): value for key, value in table.items()}
    for key in table.keys() - parameters.keys():
        raise RefusedError(f"{where(key)} is not a setting", hint=closest(key, parameters))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in table:
            raise RefusedError(f"{where(key)} is missing")
    arguments = {key: _fit(value, types[key], key, where) for key, value in table.items()}
    try:
        return make(**arguments)
    except RefusedError as error:
        raise RefusedError(f"{where('a setting')} is refused: {error.message}", error.hint) from None


def _fit(value: Any, wanted: Any, key: str, where: Callable[[str], str]) -> Any:
    """`value` as the type `wanted`, so that a slip is named here, and does not fail somewhere in the executor."""
    origin, parts = get_origin(wanted) or wanted, get_args(wanted)
    if origin in (Union, UnionType):
        errors = []
        for part in list(filter(is_dataclass, parts)) or parts:
            try:
                return _fit(value, part, key, where)
            except RefusedError as error:
                errors.append(error)
        raise errors[0]
    if origin is Any or not isinstance(origin, type):
        return value
    if origin in _WRITTEN_AS:
        if type(value) is origin or (origin is float and type(value) is int):
            return value
        if origin is str and type(value) is int:  # As in `head_cpu = 4`. TOML has already turned 2.50 into 2.5.
            return str(value)
        raise RefusedError(f"{where(key)} must be {_WRITTEN_AS[origin]}")
    if issubclass(origin, Sequence):
        if not isinstance(value, list):
            raise RefusedError(f"{where(key)} must be a list")
        return [_fit(item, parts[0] if parts else Any, f"{key}[{index}]", where) for index, item in enumerate(value)]
    if issubclass(origin, os.PathLike):
        return Path(_fit(value, str, key, where)).expanduser()
    if not isinstance(value, dict) or not (is_dataclass(origin) or issubclass(origin, Mapping)):
        raise RefusedError(f"{where(key)} must be a table")
    if is_dataclass(origin):
        return _build(origin, value, lambda inner: where(f"{inner} of {key}"))
    return {name: _fit(item, parts[1] if parts else Any, f"{key}.{name}", where) for name, item in value.items()}
