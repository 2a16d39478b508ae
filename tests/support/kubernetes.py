"""Kubernetes' own control plane, from conda-forge, installed before the session is sealed."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".wheels" / "kubernetes"
PACKAGES = ["kubernetes-server", "etcd"]

_PREFIX = FOLDER / "prefix"
_RECORD = FOLDER / "installed.txt"


def programs() -> Path:
    """The folder with etcd, kube-apiserver and the rest. Skips the test if it has not been prepared."""
    import pytest  # Here, as `prepare` runs before anything is installed.

    if not (_RECORD.exists() and _RECORD.read_text().split() == PACKAGES):
        pytest.skip("there is no kube-apiserver; with micromamba installed, run: python -m tests.support.kubernetes")
    return _PREFIX / "bin"


def prepare():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with _RECORD.open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read().split() == PACKAGES:
            return
        if not shutil.which("micromamba"):
            sys.exit("micromamba is not on PATH; it installs Kubernetes' programs from conda-forge")
        record.truncate(0)
        shutil.rmtree(_PREFIX, ignore_errors=True)
        command = ["micromamba", "create", "--yes", "--prefix", _PREFIX, "--override-channels", "-c", "conda-forge"]
        result = subprocess.run([*command, *PACKAGES], capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stdout[-2000:] + result.stderr)
        print(*PACKAGES, file=record)


if __name__ == "__main__":
    prepare()
