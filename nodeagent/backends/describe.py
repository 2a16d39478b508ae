"""Turns a command and the folder that it belongs in into work, by the same rules as a job on a fleet."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any

from nodeagent.backends import runtime_env, scripts
from nodeagent.backends.work import Kind, Work
from nodeagent.client.draft import Draft, draft
from nodeagent.errors import RefusedError
from nodeagent.model.spec import LastingCluster
from nodeagent.model.venv import VenvSpec

StrPath = str | os.PathLike[str]


def describe(
    kind: Kind,
    name: str,
    command: str,
    workdir: StrPath | None,
    *,
    cluster: str | None = None,
    runtime_env_yaml: runtime_env.Source | None = None,
    pre_ray_start_commands: Sequence[str] | None = None,
) -> Work:
    if not isinstance(command, str) or (kind is Kind.JOB and not command.strip()):
        raise RefusedError("the command must be a line of shell", hint='command="python train.py"')
    commands = [pre_ray_start_commands] if isinstance(pre_ray_start_commands, str) else pre_ray_start_commands or []
    if not isinstance(commands, Sequence) or not all(isinstance(each, str) and "\0" not in each for each in commands):
        raise RefusedError("pre_ray_start_commands must be a list of lines of shell")
    if not isinstance(workdir, str | os.PathLike | None):
        raise RefusedError(f"workdir must be the path of a folder, not {type(workdir).__name__}")

    folder = None if workdir is None else Path(os.path.expanduser(workdir)).resolve()
    for_ray = runtime_env.read(runtime_env_yaml, folder or Path())
    if named := for_ray.pop("working_dir", None):
        folder = _agreed(folder, named)
    excludes = for_ray.pop("excludes", ())
    with folder_or_empty(folder) as cwd:
        work = from_draft(name, drafted([command] if command else [], cwd, {"shell": True}))
    selection = work.selection if folder else None
    if selection and excludes:
        selection = runtime_env.excluding(selection, work.workdir, excludes)
    setup = scripts.in_turn([*filter(None, [work.setup]), *commands]) if commands else work.setup
    work = replace(work, command=command, selection=selection, setup=setup, runtime_env=for_ray)
    return replace(work, cluster=cluster, venv=VenvSpec(), time_limit=None) if cluster else work


def drafted(command: Sequence[str], cwd: Path, layer: Mapping[str, Any]) -> Draft:
    """A Ray job or, with no command, a cluster, with the user's and the project's defaults under `layer`."""
    return draft(command, cwd, {**layer, "ray": True, "in_place": False}, {}, None if command else LastingCluster())


def from_draft(name: str, job: Draft) -> Work:
    spec = job.spec
    return Work(
        Kind.CLUSTER if spec.cluster else Kind.JOB,
        name,
        " ".join(map(quote, spec.group.command)),
        selection=job.selection,
        workdir=spec.code.workdir,
        venv=spec.group.venv,
        setup=_setup(job),
        env=spec.env,
        secrets=job.secrets,
        time_limit=spec.time_limit,
    )


@contextmanager
def folder_or_empty(folder: Path | None) -> Iterator[Path]:
    if folder is not None:
        yield folder
        return
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, ".git").mkdir()  # Or a stray project above it would be taken for the job's code.
        yield Path(empty)


def _setup(job: Draft) -> str:
    """From its own place if possible, as scripts find their neighbours through BASH_SOURCE."""
    if (setup := job.spec.setup) is None:
        return ""
    code, path = job.selection, setup.path or ""
    if code and path in code.files and (code.root / path).read_bytes() == os.fsencode(setup.text):
        return f'source "$NODEAGENT_CODE_DIR"/{quote(path)}'
    return setup.text


def _agreed(folder: Path | None, working_dir: str) -> Path:
    if "://" in working_dir:
        raise RefusedError("working_dir in the runtime environment must be a local folder", "workdir=FOLDER")
    named = Path(working_dir).expanduser()
    if folder is not None and folder not in (named.resolve(), (folder / named).resolve()):
        message = f"working_dir in the runtime environment is {working_dir}, and the workdir is {folder}"
        raise RefusedError(message, "leave out one of the two")
    return folder or named.resolve()
