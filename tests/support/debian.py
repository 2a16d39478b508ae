"""A minimal Debian with systemd and Python, made before the session is sealed: test hosts and images start from it."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".wheels" / "debian"
PACKAGES = ["systemd", "dbus", "python3", "python3-venv", "sudo"]

_ROOT = FOLDER / "root"
_RECORD = FOLDER / "built.txt"


def root() -> Path:
    """The root folder, which tests share and must not change. Skips the test if it has not been prepared."""
    import pytest  # Here, as `prepare` runs before anything is installed.

    if os.geteuid() != 0:
        pytest.skip("a Debian root is of use only to root")
    if not (_RECORD.exists() and _RECORD.read_text().split() == PACKAGES):
        pytest.skip("there is no Debian root; with debootstrap installed, run: python -m tests.support.debian")
    return _ROOT


def prepare():
    """Builds this host's release of Debian from this host's mirror, unless an earlier run has."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with _RECORD.open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if record.read().split() == PACKAGES:
            return
        record.truncate(0)
        shutil.rmtree(_ROOT, ignore_errors=True)
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        debootstrap = ["debootstrap", "--variant=minbase", f"--include={','.join(PACKAGES)}"]
        # In a mount namespace, so that an interrupted build leaves no /proc mounted in the folder.
        command = ["unshare", "--mount", *debootstrap, release, _ROOT, _mirror(release)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stdout[-2000:] + result.stderr)
        for package in (_ROOT / "var/cache/apt/archives").glob("*.deb"):
            package.unlink()
        print(*PACKAGES, file=record)


def _mirror(release):
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", f"Codename: {release}"]
    mirrors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return mirrors[0] if mirrors else sys.exit(f"apt knows no mirror of {release}; run: apt-get update")


if __name__ == "__main__":
    prepare()
