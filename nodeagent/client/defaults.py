"""The user's and the project's defaults for the job flags."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nodeagent.errors import RefusedError
from nodeagent.home import Home
from nodeagent.model.options import read_layer
from nodeagent.textfile import read_toml
from nodeagent.venvs.discover import find_project


def user_defaults() -> Mapping[str, Any]:
    if not Home.current().config_file.exists():
        return {}
    from nodeagent.config import load_config

    return load_config().defaults


def project_table(project: Path) -> dict[str, Any]:
    """`[tool.nodeagent]`, as it is written."""
    path = project / "pyproject.toml"
    tools = _in_any_case(read_toml(path), "tool")
    if not all(isinstance(each, dict) for each in tools):
        raise RefusedError(f"tool in {path} must be a table")
    table, *others = [table for each in tools for table in _in_any_case(each, "nodeagent")] or [{}]
    if others:
        raise RefusedError(f"{path} has [tool.nodeagent] twice, in different letter case", "keep one")
    return read_layer(table, lambda key: f"{key} under [tool.nodeagent] in {path}")


def _in_any_case(table: Mapping[str, Any], name: str) -> list[Any]:
    return [value for key, value in table.items() if key.lower() == name]


def project_defaults(cwd: Path) -> dict[str, Any]:
    """Its paths are relative to pyproject.toml, wherever in the project the command is typed."""
    if (project := find_project(cwd)) is None:
        return {}
    found = project_table(project)
    for name in found.keys() & {"requirements", "setup", "output", "interpreter"}:
        if name != "interpreter" or "/" in found[name]:
            found[name] = str(typed_path(project, found[name]))
    found["env_file"] = tuple(str(typed_path(project, file)) for file in found.get("env_file", ()))
    found["include"] = tuple(os.path.join(glob.escape(str(project)), each) for each in found.get("include", ()))
    return found


def typed_path(cwd: Path, typed: str) -> Path:
    return Path(os.path.normpath(cwd / os.path.expanduser(typed)))
