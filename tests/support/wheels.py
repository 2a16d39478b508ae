"""A folder of real wheels, downloaded before the session is sealed. It is the only index that tests have."""

import fcntl
import importlib.util
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from tests.support import uv_cache

REPO = Path(__file__).parents[2]
WHEELS = REPO / ".wheels"
UV_CACHE = WHEELS / "uv-cache"
RAY = version("ray")
OLDER_RAY, MIDDLE_RAY = "2.52.1", "2.56.1"

# Each list is resolved by itself, so two may hold different versions of one package.
WANTED = [
    [*tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"], f"ray[default]=={RAY}"],
    ["hatchling", "editables", "setuptools", "wheel"],
    ["scikit-learn"],
    ["dumb-init"],
    [f"ray[default]=={OLDER_RAY}"],
    [f"ray[default]=={MIDDLE_RAY}"],
]

# Only beside an installed PyTorch, as in CI: for most platforms it is a download of several GB.
if importlib.util.find_spec("torch"):
    WANTED.append(["torch==2.13.0"])


def prepare():
    """Does what no earlier run has done."""
    WHEELS.mkdir(exist_ok=True)
    with (WHEELS / "downloaded.txt").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        done = record.read().splitlines()
        for requirements in WANTED:
            downloaded = f"{sys.implementation.cache_tag} {' '.join(requirements)}"
            if downloaded not in done:
                _download(requirements)
                print(downloaded, file=record, flush=True)
        # After every download, since a later one may bring a newer version, which uv would then choose.
        unpacked = f"uv {version('uv')} unpacked {WANTED} for {sys.implementation.cache_tag} in {UV_CACHE}"
        if unpacked not in done:
            print("unpacking the wheels for the tests", file=sys.stderr)
            uv_cache.fill(UV_CACHE, WHEELS, WANTED)
            print(unpacked, file=record)


def _download(requirements):
    print(f"downloading wheels for the tests: {' '.join(requirements)}", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", WHEELS]
    result = subprocess.run([*pip, *requirements], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)


if __name__ == "__main__":
    prepare()
