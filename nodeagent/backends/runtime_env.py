"""Reads the runtime environment that users write for `ray job submit`."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Any

from nodeagent.client.ignore import IgnoreFile
from nodeagent.client.selection import Selection
from nodeagent.errors import RefusedError
from nodeagent.model import tables
from nodeagent.model.spec import MAX_STRING_BYTES, validate_variables
from nodeagent.textfile import read_text

Source = str | os.PathLike[str] | Mapping[str, Any]

EXCLUDED = "excludes in the runtime environment"
_MAX_BYTES = MAX_STRING_BYTES // 2  # It travels in one variable.
_KEYS = {
    *("conda", "config", "container", "env_vars", "excludes", "image_uri", "java_jars", "pip", "preload_modules"),
    *("py_executable", "py_modules", "uv", "worker_process_setup_hook", "working_dir"),
}


def read(source: Source | None, folder: Path) -> dict[str, Any]:
    """From a file, YAML text or a mapping. What it says of files in `folder` is put in terms that travel."""
    where, found = _load(source or {})
    if not isinstance(found, Mapping):
        raise RefusedError(f"{where} must be a mapping, such as `env_vars: {{SEED: '1'}}`")
    env = {str(key).strip().lower(): value for key, value in found.items() if value is not None}
    for key in env.keys() - _KEYS:  # Ray ignores one that it does not know, since it may be a plugin's.
        if meant := get_close_matches(key, _KEYS, n=1, cutoff=0.8):
            raise RefusedError(f"{where} has the unknown key {key}", meant[0])
    for key in env.keys() & _READERS.keys():
        try:
            env[key] = _READERS[key](env[key])
        except ValueError as error:
            raise RefusedError(f"{key} in {where} must be {error}") from None
    validate_variables(env.get("env_vars", {}))
    if local := [module for module in env.get("py_modules", ()) if "://" not in module]:
        raise RefusedError(f"py_modules in {where} names the local {local[0]:.200}", "keep it in the workdir")
    for key in ("pip", "uv"):
        if isinstance(env.get(key), str):
            lines = map(str.strip, read_text(folder / env[key]).splitlines())
            env[key] = [line for line in lines if line and not line.startswith("#")]
    return _plain(env, where)


def excluding(selection: Selection, workdir: str, patterns: Sequence[str]) -> Selection:
    """Without the files under `workdir` that `excludes` names, in the manner of a .gitignore."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(*patterns, sep="\n", file=file, flush=True)
        rules = IgnoreFile(Path(file.name))

    def excluded(name: str) -> bool:
        if not PurePosixPath(name).is_relative_to(workdir):
            return False
        path = PurePosixPath(name).relative_to(workdir)
        return any(rules.ignores(str(each), is_folder=each != path) for each in (path, *path.parents[:-1]))

    skipped = dict.fromkeys(filter(excluded, selection.files), EXCLUDED)
    files = {name: size for name, size in selection.files.items() if name not in skipped}
    return replace(selection, files=files, skipped=selection.skipped | skipped)


def _load(source: Source) -> tuple[str, object]:
    import yaml

    if isinstance(source, Mapping):
        return "runtime_env_yaml", source
    if not isinstance(source, str | os.PathLike):
        raise RefusedError(f"runtime_env_yaml must be a file, YAML text or a mapping, not {type(source).__name__}")
    if isinstance(source, str) and not os.path.exists(source) and set(source) & set(":{\n"):
        where, text = "runtime_env_yaml", source
    else:
        where, text = os.fspath(source), read_text(Path(source).expanduser())
    try:
        return where, yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The line itself is not shown: it may hold a password.
        mark = getattr(error, "problem_mark", None)
        raise RefusedError(f"{where} is not valid YAML" + (f", at line {mark.line + 1}" if mark else "")) from None


def _plain(env: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Piece by piece, since a few lines of YAML aliases can stand for gigabytes."""
    text = ""
    try:
        for piece in json.JSONEncoder().iterencode(env):
            if len(text := text + piece) > _MAX_BYTES:
                raise RefusedError(f"{where} is over the limit of 64 KiB")
    except (TypeError, ValueError, RecursionError):
        raise RefusedError(f"{where} may hold only text, numbers, lists and mappings") from None
    return dict(json.loads(text))


_READERS: Mapping[str, tables.Reader] = {
    "env_vars": tables.variables,
    "excludes": tables.texts,
    "py_modules": tables.texts,
    "working_dir": tables.text,
}
