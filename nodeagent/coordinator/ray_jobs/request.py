"""Reads the body of a submission. Whatever cannot be honoured is refused by name."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from nodeagent.coordinator.ray_jobs.order import Wanted
from nodeagent.errors import RefusedError
from nodeagent.model import tables
from nodeagent.model.options import JobOptions, read_layer
from nodeagent.model.spec import validate_variables

_FIELDS = {"entrypoint", "submission_id", "job_id", "runtime_env", "metadata", "entrypoint_num_gpus"}
_RUNTIME_ENV = {"working_dir", "py_modules", "env_vars", "pip", "uv"}
# The client has applied the first, and the rest steer Ray's own installer, which does not run.
_NO_EFFECT = {"excludes", "config", "_ray_commit", "_ray_release", "_inject_current_ray"}
_NO_EFFECT_ON_PACKAGES = {"pip_check", "pip_version", "uv_check", "uv_version"}
_NO_EFFECT_OPTIONS = ("--no-cache", "--no-cache-dir", "--disable-pip-version-check")

_INSTEAD = {
    "entrypoint_num_cpus": "cpus in --metadata-json, which sizes the cluster's bundles",
    "entrypoint_memory": "memory in --metadata-json, which sizes the cluster's bundles",
    "conda": "interpreter or setup in --metadata-json, for a conda environment that every node has",
    "container": "pip, uv, or a uv project in the working directory",
    "image_uri": "pip, uv, or a uv project in the working directory",
    "py_executable": "interpreter in --metadata-json",
    "worker_process_setup_hook": "ray.init(runtime_env=...) in the driver",
}
_REFUSED_FLAGS = {
    "secret": ("it takes its value from a shell, which a submission does not have", "env_vars in the runtime_env"),
    "in_place": ("a submission always brings its code", "--working-dir"),
    "ray": ("a submission always gets a Ray cluster", "leave it out"),
    "shell": ("an entrypoint is always run by a shell", "leave it out"),
}
_SHAPE_FLAGS = {"nodes", "gpus_per_node", "procs_per_node", "workers", "gpus_per_worker", "gpus"}
_VENV_FLAGS = {"interpreter", "requirements", "extra", "dep_group"}
_READERS = {flag.name: flag.metadata["reader"] for flag in fields(JobOptions)}
# People also use these as labels, as in "priority": "high". So they are flags only where the value reads as one.
_ALSO_LABELS = {"priority", "preemptible", "after", "after_any", "array", "max_running"}
_ALSO_LABELS |= {"gpu_model", "gpu_memory", "node_label", "on_node", "exclude_node"}
_NEAR_MISS = 0.85  # Takes "gpu" and "node" for slips, and leaves "notes" to the user.


def read_request(body: Mapping[str, Any]) -> tuple[str | None, Wanted]:
    """The submission id, if the client chose one, and what it asks for."""
    _refuse_others(body, _FIELDS, "")
    entrypoint = body.get("entrypoint")
    if not isinstance(entrypoint, str) or not entrypoint.strip():
        raise RefusedError("there is no entrypoint to run", hint="ray job submit -- python train.py")
    submission_id = _submission_id(body.get("submission_id") or body.get("job_id"))

    flags = _flags(_texts_by_name(body.get("metadata"), "metadata"))
    if body.get("entrypoint_num_gpus") is not None and not flags.keys() & _SHAPE_FLAGS:
        gpus = str(body["entrypoint_num_gpus"]).removesuffix(".0")
        flags |= read_layer({"gpus": gpus}, lambda key: "entrypoint_num_gpus")
    if submission_id:
        flags.setdefault("name", submission_id.replace(":", "-"))

    runtime_env = body.get("runtime_env") or {}
    if not isinstance(runtime_env, dict):
        raise RefusedError("runtime_env must be an object")
    # This is how Ray is told to use the working directory's uv project, which we do unasked.
    implied = {"py_executable"} if runtime_env.get("py_executable") == "uv run" else set()
    _refuse_others(runtime_env, _RUNTIME_ENV | _NO_EFFECT | implied, " in the runtime_env")
    requirements = _requirements(runtime_env)
    if requirements and (rivals := flags.keys() & _VENV_FLAGS):
        raise RefusedError(f"{min(rivals)} in the metadata cannot be combined with pip or uv in the runtime_env")
    env_vars = _texts_by_name(runtime_env.get("env_vars"), "env_vars")
    validate_variables(env_vars)
    working_dir = runtime_env.get("working_dir")
    py_modules = _texts(runtime_env.get("py_modules"), "py_modules")
    return submission_id, Wanted(
        entrypoint,
        flags,
        working_dir=_package(working_dir, "working_dir", (".zip",)) if working_dir else None,
        py_modules=tuple(_package(uri, "py_modules", (".zip", ".whl")) for uri in py_modules),
        requirements=requirements,
        env_vars=env_vars,
    )


def _refuse_others(given: Mapping[str, Any], known: set[str], where: str) -> None:
    for name, value in given.items():
        if name not in known and value not in (None, {}, []):
            raise RefusedError(f"{name:.80}{where} is not supported", _INSTEAD.get(name, "leave it out"))


def _submission_id(given: object) -> str | None:
    if given is None:
        return None
    # Ray's client puts the id into URLs unquoted, so with one of these the job could never be asked about again.
    if isinstance(given, str) and re.fullmatch(r"(?!\.\.?$)[^/?#%{}]{1,128}", given) and given.isprintable():
        return given
    raise RefusedError(f"{given!r:.140} cannot be a submission_id: use 1 to 128 characters, and none of / ? # % {{ }}")


def _flags(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The job flags among the metadata. The other keys are the user's own."""
    table: dict[str, object] = {}
    for key, value in metadata.items():
        name = key.strip().lower().replace("-", "_")
        if name in _REFUSED_FLAGS:
            why, hint = _REFUSED_FLAGS[name]
            raise RefusedError(f"{key} in the metadata is not supported: {why}", hint)
        if name in _READERS:
            try:
                given = {key: _unfolded(key, value) if _READERS[name] in (tables.texts, tables.variables) else value}
                read_layer(given, lambda key: f"{key} in the metadata")
                table |= given
            except RefusedError:
                if name not in _ALSO_LABELS:
                    raise
        elif meant := get_close_matches(name.removeprefix("num_"), _READERS.keys() - _ALSO_LABELS, 1, _NEAR_MISS):
            # Kept as a mere label, it would leave the job to run in the wrong shape.
            raise RefusedError(f"{key} in the metadata is not a job flag, but is very like one", hint=meant[0])
    return read_layer(table, lambda key: f"{key} in the metadata")


def _unfolded(key: str, value: str) -> object:
    """Metadata holds only strings, so a list is spelt with commas, or as JSON."""
    if not value.lstrip().startswith(("[", "{")):
        # A comma starts a new variable only before a name: NCCL_IB_HCA=mlx5_0,mlx5_1 is one.
        separator = r",(?=\s*[\w.-]+=)" if "=" in value else ","
        return [item.strip() for item in re.split(separator, value) if item.strip()]
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise RefusedError(f"{key} in the metadata starts like JSON, but is not valid JSON") from None


def _requirements(runtime_env: Mapping[str, Any]) -> tuple[str, ...]:
    if runtime_env.get("pip") and runtime_env.get("uv"):
        raise RefusedError("pip in the runtime_env cannot be combined with uv")
    tool = "uv" if runtime_env.get("uv") else "pip"
    listed = runtime_env.get(tool)
    if isinstance(listed, dict):
        options = "uv_pip_install_options" if tool == "uv" else "pip_install_options"
        _refuse_others(listed, {"packages", options} | _NO_EFFECT_ON_PACKAGES, f" under {tool} in the runtime_env")
        for option in _texts(listed.get(options), options):
            if option not in _NO_EFFECT_OPTIONS:
                name = option.partition("=")[0]  # Its value may be an index's address, with a password.
                hint = "an option of requirements files, such as --index-url URL, as an item of packages"
                raise RefusedError(f"{name:.80} in {options} is not supported", hint)
        listed = listed.get("packages")
    return tuple(listed.splitlines()) if isinstance(listed, str) else _texts(listed, tool)


def _package(uri: object, field: str, suffixes: tuple[str, ...]) -> str:
    scheme, is_uri, name = str(uri).partition("://")
    if scheme != "gcs":
        # Only the scheme is repeated: the rest may hold credentials.
        what = f"a remote URI ({scheme:.20}://)" if is_uri else "a path that was not uploaded"
        raise RefusedError(f"{what} in {field} is not supported", "a local folder, which Ray's client uploads")
    if not name.endswith(suffixes):
        raise RefusedError(f"{name:.200} in {field} is not supported", f"a folder, or a {' or '.join(suffixes)} file")
    return name


def _texts(value: object, field: str) -> tuple[str, ...]:
    if value is None:
        return ()
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise RefusedError(f"{field} must be a list of strings")
    return tuple(value)


def _texts_by_name(value: object, field: str) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise RefusedError(f"{field} must be an object whose values are strings")
    return value
