"""The part of `venv=` that runs on the nodes, as Ray tasks."""

import hashlib
import json
import os
import platform
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model.venv import VenvSpec
from nodeagent.workers._code import Place

if TYPE_CHECKING:
    from nodeagent.venvs.cache import VenvCache

# Reads Ray's version without importing it, which takes a second.
_VERSIONS = """
import json, platform, importlib.metadata as metadata
ray = next((found.version for found in metadata.distributions(name="ray")), None)
print(json.dumps([platform.python_version(), ray]))
"""


@dataclass(frozen=True)
class Order:
    spec: VenvSpec
    root: Place  # Of the code.
    digests: Mapping[str, str | None]  # Of the files that decide the venv, as the driver sees them.


@dataclass(frozen=True)
class _Build:
    """How this node builds venvs. In a job that is the agent's way, or what the agent prefetched would go unused."""

    settings: Mapping[str, str] = field(repr=False)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    build_env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def here(cls) -> "_Build":
        from nodeagent.venvs.cache import node_settings

        scratch = os.environ.get("NODEAGENT_SCRATCH_DIR")
        if not scratch or not (file := Path(scratch, "build.json")).exists():  # No agent started this Ray node.
            return cls(node_settings(os.environ))
        job = json.loads(file.read_text())
        values = {name: os.environ[name] for name in job["secrets"] if name in os.environ}
        return cls(job["settings"], values, job["build_env"])

    def complete(self, spec: VenvSpec) -> VenvSpec:
        from nodeagent.venvs.python import own_python

        if not spec.needs_building:
            return spec
        # The cluster's Python is the one that the job's --python chose. Asked for by version, or by the project's
        # requires-python, uv may find another that fits, whose workers Ray would not accept.
        by_version = spec.python is None or is_met(spec.python)
        python = own_python().executable if by_version else spec.python
        return replace(spec, python=python, build_env=spec.build_env or self.build_env)


def is_met(version: str) -> bool:
    """Whether this process's Python is that version, such as "3.12"."""
    return f"{platform.python_version()}.".startswith(f"{version}.")


def digest(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def mismatch(subject: str, what: str, theirs: str, ours: str) -> RefusedError:
    """Ray would start such a worker again and again, and never say why it does not join."""
    hint = f"pin ray=={ours} in the project" if what == "Ray" else f"use Python {ours} for every venv of the job"
    return RefusedError(f"{subject} {what} {theirs}, but the Ray cluster runs {what} {ours}", hint)


def resolve(order: Order, node: str) -> str:
    with _naming(node):
        build = _Build.here()
        return _cache(node, build).resolve(build.complete(order.spec), _code(order), build.secrets)


def provide(order: Order, node: str, resolution: str | None, search_paths: Mapping[str, str]) -> dict[str, Any]:
    """The `runtime_env` of a worker in this venv. `search_paths` are the group's own PATH and PYTHONPATH, if any."""
    from nodeagent.venvs import lease

    scratch = os.environ.get("NODEAGENT_SCRATCH_DIR") or ray._private.worker._global_node.get_session_dir_path()
    thin = Path(scratch, f"venv-{secrets.token_hex(4)}")
    try:
        with _naming(node):
            build = _Build.here()
            spec = build.complete(order.spec)
            venv = _cache(node, build).provide(spec, _code(order), resolution, build.secrets, thin)
            env = {**venv.env, "PATH": os.pathsep.join(venv.path)}
            for name in env.keys() & {"PATH", "PYTHONPATH"}:
                env[name] = os.pathsep.join(filter(None, [env[name], search_paths.get(name, os.environ.get(name))]))
            _check_versions(venv.python, env)
        lease.grant(thin)  # The folder outlives the group: the cache may evict the venv once the workers are gone.
    except BaseException:
        shutil.rmtree(thin, ignore_errors=True)
        raise
    return {"py_executable": shlex.quote(str(venv.python)), "env_vars": env}


def _cache(node: str, build: _Build) -> "VenvCache":
    from nodeagent.home import Home
    from nodeagent.venvs.cache import VenvCache

    def report(sentence: str) -> None:
        print(f"{node}: {sentence}", file=sys.stderr)  # Ray passes it on to the driver.

    root = os.environ.get("NODEAGENT_VENV_CACHE") or Home.current().venvs()
    uv_cache = os.environ.get("UV_CACHE_DIR") or Home.current().uv_cache
    return VenvCache(Path(root), Path(uv_cache), build.settings, report)


def _code(order: Order) -> Path:
    """An old checkout at the same path would give this node other packages than the rest."""
    root = order.root.on_this_node()
    for name, expected in order.digests.items():
        if (found := digest(root / name)) != expected:
            state = "is missing" if found is None else "differs from the driver's"
            raise RefusedError(
                f"{root / name} {state}",
                'send the code with init_ray(runtime_env={"working_dir": "."}), which leaves out what git ignores, '
                "or keep it at the same path on every node",
            )
    return root


def _check_versions(python: Path, env: Mapping[str, str]) -> None:
    answer = subprocess.run([python, "-c", _VERSIONS], env={**os.environ, **env}, capture_output=True, text=True)
    if answer.returncode != 0:
        raise RefusedError(f"{python} does not start:\n{answer.stderr.strip()}")
    python_version, ray_version = json.loads(answer.stdout.splitlines()[-1])
    if python_version != platform.python_version():
        raise mismatch("the venv has", "Python", python_version, platform.python_version())
    if ray_version is None:
        raise RefusedError("the venv has no Ray, which every worker needs", f"add ray=={ray.__version__} to it")
    if ray_version != ray.__version__:
        raise mismatch("the venv has", "Ray", ray_version, ray.__version__)


@contextmanager
def _naming(node: str) -> Iterator[None]:
    try:
        yield
    except NodeagentError as error:
        raise type(error)(f"on {node}, {error.message}", error.hint) from None
