"""What every side of every work starts from: its variables, and a small project."""

import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from benchmarks.harness.bench import run
from nodeagent.raynode import QUIET_ENV
from tests.support import packages, wheels

SCRIPTS = Path(sysconfig.get_path("scripts"))
CLOCK = ["date", "+%s.%N"]
_FOREIGN = ("RAY_", "UV_", "PIP_", "XDG_", "NODEAGENT_", "CUDA_", "SLURM_", "PYTHON")
_PROJECT = """
[project]
name = "demo"
version = "1"
requires-python = "=={version.major}.{version.minor}.*"
dependencies = {dependencies}

[tool.uv]
environments = ["sys_platform == 'linux'"]  # The wheels are this host's alone.
"""


def environment(folder: Path) -> dict[str, str]:
    """A Ray that stays quiet, bytecode that is kept, and the tests' wheels for an index."""
    home = packages.write(folder / "user", {"ray_bootstrap_config.yaml": "{}\n"})
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    return {
        **{name: value for name, value in kept.items() if not name.lower().endswith("_proxy")},
        **QUIET_ENV,
        "HOME": str(home),
        "PATH": f"{SCRIPTS}:{os.environ['PATH']}:/usr/sbin:/sbin",
        "NODEAGENT_LOCK_DIR": str(folder),
        "UV_FIND_LINKS": str(wheels.WHEELS),
        "UV_OFFLINE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }


def write_project(folder: Path, dependencies: Sequence[str] = ("six",), files: Mapping[str, str] = {}) -> Path:
    """A locked uv project of some fifty files, in a git repository."""
    table = _PROJECT.format(dependencies=list(dependencies), version=sys.version_info)
    model = {f"model/part{number}.py": "pass\n" * 500 for number in range(50)}
    packages.write(folder, {"pyproject.toml": table, ".gitignore": "*.ckpt\n", **model, **files})
    run(find_uv_bin(), "lock", cwd=folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", "commit", "-m", "all", cwd=folder)
    return folder


def last_stamp(output: str, count: int) -> float:
    """The latest of the `count` times that end the lines of `output`."""
    stamps = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(stamps) == count, output
    return max(stamps)
