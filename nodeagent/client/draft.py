"""Turns a command, its flags and the folder that it was typed in into a job."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nodeagent.client import git
from nodeagent.client.defaults import project_defaults, typed_path, user_defaults
from nodeagent.client.groups import JobFile, draft_groups
from nodeagent.client.selection import Selection, select
from nodeagent.errors import RefusedError
from nodeagent.home import Home
from nodeagent.model.options import JobOptions, combine
from nodeagent.model.spec import Array, Code, JobSpec, LastingCluster, Setup, validate
from nodeagent.model.venv import VenvKind
from nodeagent.textfile import read_env_file, read_text
from nodeagent.venvs.discover import Discovery, discover
from nodeagent.venvs.project import inline_metadata


@dataclass(frozen=True)
class Draft:
    spec: JobSpec  # As if it ran in place. If `selection` is set, it still needs its snapshot.
    selection: Selection | None
    secrets: Mapping[str, str] = field(repr=False)
    warnings: Sequence[str] = ()


def draft(
    command: Sequence[str],
    cwd: Path,
    flags: Mapping[str, Any],
    fleet_defaults: Mapping[str, Any],
    cluster: LastingCluster | None = None,
    path: Path | None = None,
) -> Draft:
    if not cwd.is_dir():
        raise RefusedError(f"there is no folder {cwd}")
    file = _read(cwd / os.path.expanduser(path)) if path else JobFile()
    if not command and not file.groups[0].command and cluster is None:
        if path:
            raise RefusedError(f"{path} has no command to run", hint="command: python train.py")
        raise RefusedError("there is no command to run", hint="nodeagent run -- python train.py")
    cwd = cwd.resolve()
    defaults = (fleet_defaults, user_defaults(), project_defaults(cwd))
    options = combine(*defaults, file.options, flags)

    groups, discoveries = draft_groups(command, cwd, defaults, file, flags)
    found = next((each for each, group in zip(discoveries, groups, strict=True) if not group.service), discoveries[0])
    for_groups = [_group_venv(found, cwd, options, extras) for extras in options.group_venv]
    from_files = {
        name: value for each in options.env_file for name, value in read_env_file(typed_path(cwd, each)).items()
    }
    output = typed_path(cwd, options.output) if options.output else None
    spec = JobSpec(
        name=_default_name(found.command) if options.name is None else options.name,
        groups=tuple(groups),
        code=Code(None, str(found.root), str(cwd.relative_to(found.root))),
        ray=options.ray,
        setup=_setup(typed_path(cwd, options.setup), found.root) if options.setup else None,
        env=from_files | dict(options.env),
        output=os.path.relpath(output, found.root) if output else None,
        grace=options.grace,
        group_venvs=tuple(group.spec for group in for_groups),
        cluster=cluster,
        time_limit=options.time,
        warning=options.warning,
        retries=options.retries,
        fault_retries=options.fault_budget,
        lease=options.lease,
        stall=None if cluster else options.stall,  # A cluster has no workers to show progress.
        priority=options.priority,
        preemptible=options.preemptible,
        after=_job_names(options.after),
        after_any=_job_names(options.after_any),
        array=_array(options, {**file.options, **flags}, cluster),
        venv_digest=_venv_digest([*discoveries, *for_groups]),
    )
    secrets = _secrets(options.secret) | (_head_token() if spec.outside_head else {})
    validate(spec, secrets)
    found = replace(found, needs=tuple(name for each in (*discoveries, *for_groups) for name in each.needs))
    with git.head(found.root) as head:
        selection, warnings = (None, []) if options.in_place else _select(found, cwd, options, output)
        commit, dirty = head()
    return Draft(
        replace(spec, code=replace(spec.code, git_commit=commit, git_dirty=dirty)), selection, secrets, warnings
    )


def _read(path: Path) -> JobFile:
    from nodeagent.client.job_file import read_job_file

    return read_job_file(path)


def _group_venv(job: Discovery, cwd: Path, options: JobOptions, extras: str) -> Discovery:
    names = [name.strip() for name in extras.split(",")]
    found = discover(cwd, (), extras=names, python=options.python, build_env=options.build_env)
    if found.root != job.root:
        raise RefusedError(f"--group-venv {extras} needs the code in {found.root}, and the job ships {job.root}")
    return found


def _select(found: Discovery, cwd: Path, options: JobOptions, output: Path | None) -> tuple[Selection, list[str]]:
    wanted = {found.root / name: "the venv needs it" for name in found.needs}
    warnings = []
    for pattern in options.include:
        literal = [pattern] if os.path.lexists(cwd / pattern) else []
        matches = literal or glob.glob(pattern, root_dir=cwd, recursive=True, include_hidden=True)
        if not matches:
            warnings.append(f"--include {pattern} matches nothing")
        for path in (typed_path(cwd, match) for match in matches):
            if not path.is_relative_to(found.root):
                raise RefusedError(f"--include {pattern} lies outside the project, {found.root}")
            wanted[path] = f"--include {pattern}"
    home = Home.current()
    left_out = {folder.resolve(): "nodeagent's own" for folder in (home.data, home.state, home.cache)}
    return select(found.root, wanted, left_out | ({output: "--output"} if output else {})), warnings


def _job_names(typed: Sequence[str]) -> tuple[str, ...]:
    for name in typed:
        if not name.strip() or not name.isprintable():  # As from `--after "$id"`, where that job's submit failed.
            raise RefusedError(f"--after and --after-any take a job's id or name, not {name!r:.80}")
    return tuple(name.strip() for name in typed)


def _array(options: JobOptions, asked: Mapping[str, Any], cluster: LastingCluster | None) -> Array | None:
    """A default of either flag is passed over where it has no meaning."""
    if options.array is None and "max_running" in asked:
        raise RefusedError("--max-running has no meaning without --array", hint="--array N")
    if options.array is None or (cluster and "array" not in asked):
        return None
    return Array(options.array, options.max_running)


def _venv_digest(discoveries: Sequence[Discovery]) -> str:
    """A guess at what the nodes' caches go by, which takes uv and the node's platform to know."""
    if not (to_build := [found for found in discoveries if found.spec.needs_building]):
        return ""
    from hashlib import sha256

    digest = sha256()
    for found in to_build:
        digest.update(ascii(found.spec).encode())
        if found.spec.kind is VenvKind.SCRIPT:  # Whose code changes far more often than what it needs.
            digest.update(ascii(inline_metadata(found.root / found.spec.path)).encode())
        for name in found.needs:
            if name.endswith((".lock", ".toml", ".txt", ".in")):
                digest.update((found.root / name).read_bytes())
    return digest.hexdigest()


def _setup(path: Path, root: Path) -> Setup:
    return Setup(read_text(path), str(path.relative_to(root)) if path.is_relative_to(root) else None)


def _secrets(names: Sequence[str]) -> dict[str, str]:
    for name in names:
        if "=" in name:
            name = name.partition("=")[0]
            raise RefusedError("--secret takes a name alone: others can read a command line", f"export {name}=...")
        if name not in os.environ:
            raise RefusedError(f"--secret {name}: this shell has no such variable", hint=f"export {name}=...")
    return {name: os.environ[name] for name in names}


def _head_token() -> dict[str, str]:
    """The token that Ray's own tools would use from this shell, if any."""
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        return {}
    named, usual = os.environ.get("RAY_AUTH_TOKEN_PATH"), Path.home() / ".ray" / "auth_token"
    token = os.environ.get("RAY_AUTH_TOKEN") or (read_text(Path(named or usual)) if named or usual.exists() else "")
    return {"RAY_AUTH_TOKEN": token.strip()} if token.strip() else {}


def _default_name(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0] if command else "")
    return "".join(c for c in Path(script).stem if c.isprintable() and c != ":")[:64] or "job"
