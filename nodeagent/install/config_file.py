"""An installed daemon's config file. It is written once, and from then on it is the admin's."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nodeagent.config import AgentConfig, CoordinatorConfig, load_config
from nodeagent.errors import RefusedError
from nodeagent.install.places import Places
from nodeagent.model.options import as_flag
from nodeagent.model.tables import read_values
from nodeagent.statedir import write_atomically
from nodeagent.textfile import read_toml

Settings = Mapping[str, Any]  # Each value is a string, or a table of strings.


def stored(places: Places, asked: Settings) -> Settings | None:
    """What the file says, if there is one. Refuses a file that the daemon would, or one that contradicts the flags."""
    read_values(AgentConfig if places.role == "agent" else CoordinatorConfig, dict(asked), as_flag)
    if not places.config.exists():
        return None
    load_config(places.config)
    settings: Settings = read_toml(places.config).get(places.role, {})
    found = dict(_flat(settings))
    for key, value in _flat(asked):
        if str(found.get(key)) != value:
            has = f"has {key} = {_quoted(found[key])}" if key in found else f"does not set {key}"
            raise RefusedError(
                f"{places.config} {has}, and flags do not change a file that exists",
                hint=f"set {key} = {_quoted(value)} there, or leave the flag out; then repeat this command",
            )
    return settings


def write(places: Places, settings: Settings, group: int | None = None) -> None:
    """Only its owner and `group` can read it, since `env` may come to hold passwords."""
    command = "join" if places.role == "agent" else "init"
    lines = [f"# After a change, repeat `nodeagent {command}`. Jobs run on meanwhile.", "", f"[{places.role}]"]
    for key, value in settings.items():
        if not isinstance(value, Mapping):
            lines.append(f"{key} = {_quoted(value)}")
    for key, table in settings.items():
        if isinstance(table, Mapping):
            lines += ["", f"[{places.role}.{key}]", *(f"{_key(name)} = {_quoted(table[name])}" for name in table)]
    places.config.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(places.config, "\n".join(lines) + "\n", durable=True)
    if group is not None:
        os.chown(places.config, -1, group)
        places.config.chmod(0o640)


def summary(settings: Settings) -> str:
    return ", ".join(key if key.startswith("env.") else f"{key} = {value}" for key, value in _flat(settings))


def _flat(settings: Settings) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _quoted(name)


def _quoted(value: object) -> str:
    """JSON's strings are TOML's, but for this one control character."""
    return json.dumps(str(value), ensure_ascii=False).replace("\x7f", r"\u007f")
