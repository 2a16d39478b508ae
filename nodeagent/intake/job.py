"""Lays out a submission's packages as one folder of code, and drafts the job that runs in it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from nodeagent.client.defaults import project_table
from nodeagent.client.draft import draft
from nodeagent.client.selection import Selection
from nodeagent.coordinator.ray_jobs.order import Order, Wanted
from nodeagent.errors import RefusedError
from nodeagent.intake import exports
from nodeagent.intake.fence import fenced
from nodeagent.intake.unzip import Unpacker
from nodeagent.model import tables
from nodeagent.model.options import JobOptions, as_flag, combine, read_layer
from nodeagent.model.spec import JobSpec, validate
from nodeagent.venvs.project import PYPROJECT
from nodeagent.venvs.requirements import read_requirements

_MODULES = ".ray-modules"
_REQUIREMENTS = ".ray-requirements.txt"  # At the top, so that its relative paths are the working directory's.
_NAMES_RAY = re.compile(r"ray(?![\w.-])|(\S*/)?ray-\d\S*\.whl", re.IGNORECASE)
_IN_WORKING_DIR = re.compile(rf"(file:/*)?\$\{{{exports.WORKING_DIR_VARIABLE}\}}")
_FILE_FLAGS = ("requirements", "setup", "env_file", "include", "output")


def assemble(order: Order, code: Path) -> tuple[JobSpec, dict[str, str], Selection]:
    """The job, as if it ran in place in the new folder `code`; its secrets; and its files."""
    wanted, unpacker = order.wanted, Unpacker(code, order.max_bytes)
    import_from, wheels = _lay_out(wanted, Path(order.packages), unpacker)
    fleet_defaults, flags = read_layer(order.fleet_defaults, as_flag), read_layer(wanted.flags, as_flag)
    of_project = project_table(code) if (code / PYPROJECT).is_file() else {}
    if swept := flags.keys() & {"array", "max_running"}:
        message = f"{min(swept)} in the metadata is not supported: a submission is one job"
        raise RefusedError(message, "nodeagent submit --ray --array N")
    _require_inside(flags, "in the metadata")
    _require_inside(of_project, "under [tool.nodeagent]")

    expanded, secrets = exports.referring(wanted.env_vars), _build_secrets(wanted)
    plain = {name: value for name, value in wanted.env_vars.items() if name not in expanded | secrets}
    # In place, so that the draft applies no ignore rules of ours: the client has applied Ray's.
    flags |= {"ray": True, "shell": True, "in_place": True, "env": {**flags.get("env", {}), **plain}}
    flags |= {"requirements": _REQUIREMENTS} if wanted.requirements else {}
    options = combine(fleet_defaults, of_project, flags)
    _refuse_what_needs_a_shell(options)

    # Ray installs no requirements.txt unasked, and one that was written for Ray would not list Ray itself.
    asked = options.requirements or "--with-requirements" in wanted.entrypoint
    of_fleet = [path for name in _FILE_FLAGS for path in tables.texts(fleet_defaults.get(name, ()))]
    with fenced(code, hidden=[] if asked else ["requirements.txt"], allowed=of_fleet):
        if wanted.requirements:
            _write_requirements([*wanted.requirements, *wheels], order.ray_version, unpacker)
        spec = draft([wanted.entrypoint], code, flags, fleet_defaults).spec
    spec = replace(spec, setup=exports.setup_script(expanded, import_from, spec.setup, code), array=None)
    validate(spec, secrets)
    return spec, secrets, unpacker.selection


def _lay_out(wanted: Wanted, packages: Path, unpacker: Unpacker) -> tuple[list[str], list[str]]:
    """The folders to import from, and the wheels to install."""
    import_from, wheels = [], []
    if wanted.working_dir:
        unpacker.unzip(packages / wanted.working_dir)
    if taken := unpacker.selection.files.keys() & {_MODULES, _REQUIREMENTS}:
        raise RefusedError(f"the working directory has {min(taken)}, a name that nodeagent needs", "excludes")
    for number, name in enumerate(wanted.py_modules):
        if name.endswith(".whl") and wanted.requirements:  # There is a venv to take it, with its dependencies.
            unpacker.add(f"{_MODULES}/{name}", (packages / name).read_bytes())
            wheels.append(f"./{_MODULES}/{name}")
        else:
            import_from.append(f"{_MODULES}/{number}")
            unpacker.unzip(packages / name, into=import_from[-1])
    return import_from + ([""] if wanted.working_dir else []), wheels


def _write_requirements(lines: Sequence[str], ray_version: str, unpacker: Unpacker) -> None:
    """Ray's users do not list Ray, because its own venvs inherit the cluster's."""
    code = unpacker.selection.root
    text = "".join(f"{_IN_WORKING_DIR.sub('.', line)}\n" for line in lines).encode(errors="replace")
    unpacker.add(_REQUIREMENTS, text)
    if not any(map(_NAMES_RAY.match, read_requirements(code / _REQUIREMENTS, code).lines)):
        unpacker.add(_REQUIREMENTS, text + f"ray[default]=={ray_version}\n".encode())


def _build_secrets(wanted: Wanted) -> dict[str, str]:
    """The variables that open a private index. A build sees a job's secrets, and none of its other variables."""
    named = set(re.findall(r"\$\{(\w+)\}", "\n".join(wanted.requirements)))
    return {
        name: value
        for name, value in wanted.env_vars.items()
        if name in named or re.fullmatch(r"UV_INDEX_\w+_(USERNAME|PASSWORD)", name)
    }


def _require_inside(layer: Mapping[str, Any], where: str) -> None:
    for name in _FILE_FLAGS:
        for path in tables.texts(layer.get(name, ())):
            if path.startswith(("/", "~")) or ".." in PurePosixPath(os.path.normpath(path)).parts or "\0" in path:
                raise RefusedError(f"{name} {where} must lie inside the working directory, and {path:.200} does not")


def _refuse_what_needs_a_shell(options: JobOptions) -> None:
    """The client takes these from the user's own variables and PATH."""
    if options.secret:
        message = f"secret {options.secret[0]}, a default of the project or the fleet, is not supported in a submission"
        raise RefusedError(message, "nodeagent submit --ray")
    if options.interpreter and not options.interpreter.startswith("/"):
        raise RefusedError(f"interpreter must be an absolute path on the nodes, not {options.interpreter:.200}")
