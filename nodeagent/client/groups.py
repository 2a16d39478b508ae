"""Works out each worker group's command, shape and venv, from the defaults, a job file and the flags."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nodeagent.client.defaults import typed_path
from nodeagent.errors import RefusedError
from nodeagent.model.options import GPU_KIND, PLACEMENT, SHAPE, as_flag, combine
from nodeagent.model.spec import GroupSpec
from nodeagent.venvs.discover import Discovery, discover

Layer = Mapping[str, Any]


@dataclass(frozen=True)
class WrittenGroup:
    name: str = "main"
    command: Sequence[str] | str = ()  # A string is a line of shell.
    options: Layer = field(default_factory=dict)
    service: bool = False
    colocate: str | None = None
    origin: str | None = None  # FILE:LINE.


@dataclass(frozen=True)
class JobFile:
    """The default is what a job without a file has: one group, about which the flags say everything."""

    options: Layer = field(default_factory=dict)
    groups: Sequence[WrittenGroup] = (WrittenGroup(),)


def draft_groups(
    command: Sequence[str], cwd: Path, defaults: Sequence[Layer], file: JobFile, flags: Layer
) -> tuple[list[GroupSpec], list[Discovery]]:
    """The groups, and what was found for each. All have the same root."""
    if len(file.groups) > 1 and (meant := ["the command"] if command else [*map(as_flag, SHAPE & flags.keys())]):
        names = ", ".join(group.name for group in file.groups)
        raise RefusedError(f"{min(meant)} could be meant for any of the groups {names}", "change it in the job file")
    own = {group.name: group.options for group in file.groups}
    drafted = []
    for group in file.groups:
        group = replace(group, command=command or group.command)
        implied = {"shell": True} if isinstance(group.command, str) else {}
        of_host = {name: value for name, value in own.get(group.colocate or "", {}).items() if name in PLACEMENT}
        try:
            _require_hosts_filters(group, of_host)
            drafted.append(_draft_group(group, cwd, [*defaults, implied, file.options, of_host], flags))
        except RefusedError as error:
            if group.origin is None:
                raise
            raise RefusedError(f"{group.origin}: in the group {group.name}, {error.message}", error.hint) from None
    if (kind := GPU_KIND & flags.keys()) and all(spec.shape.gpus == 0 for spec, _ in drafted):
        raise RefusedError(f"{as_flag(min(kind))} has no meaning without GPUs")
    root = min((found.root for _, found in drafted), key=lambda each: len(each.parts))  # Each is above `cwd`.
    moved = [_under(root, found) for _, found in drafted]
    return [replace(spec, venv=found.spec) for (spec, _), found in zip(drafted, moved, strict=True)], moved


def _require_hosts_filters(group: WrittenGroup, of_host: Layer) -> None:
    """A colocated group goes where its host does, so a filter of its own would be ignored."""
    filters = (PLACEMENT - SHAPE) & group.options.keys() if group.colocate else ()
    if own := sorted(name.replace("_", "-") for name in filters if group.options[name] != of_host.get(name)):
        message = f"{own[0]} has no effect, since it runs wherever {group.colocate} does"
        raise RefusedError(message, hint=f"{own[0]} in the group {group.colocate}")


def _draft_group(group: WrittenGroup, cwd: Path, below: Sequence[Layer], flags: Layer) -> tuple[GroupSpec, Discovery]:
    options = combine(*below, group.options, flags)
    line = group.command if isinstance(group.command, str) else " ".join(group.command)
    in_shell = options.shell and group.command
    if in_shell or isinstance(group.command, str):
        words: Sequence[str] = _split(line, strictly=not in_shell)
    else:
        words = group.command
    found = discover(
        cwd,
        words,
        extras=options.extra,
        dep_groups=options.dep_group,
        requirements=typed_path(cwd, options.requirements) if options.requirements else None,
        python=options.python,
        build_env=options.build_env,
        interpreter=options.interpreter,
    )
    to_run = ("bash", "-c", line) if in_shell else found.command
    env = {name: value for name, value in group.options.get("env", {}).items() if name not in flags.get("env", {})}
    return GroupSpec(to_run, options.shape(to_run), found.spec, group.name, env, group.service, group.colocate), found


def _split(script: str, *, strictly: bool) -> list[str]:
    try:
        return shlex.split(script) or [script]
    except ValueError:
        if strictly:
            raise RefusedError("the command has an unclosed quote", "a list of arguments") from None
        return script.split()


def _under(root: Path, found: Discovery) -> Discovery:
    """The same, as seen from a folder further up, which another group's venv needs."""
    down = found.root.relative_to(root)
    spec = replace(found.spec, path=str(down / found.spec.path)) if found.spec.needs_building else found.spec
    return replace(found, root=root, spec=spec, needs=tuple(str(down / name) for name in found.needs))
