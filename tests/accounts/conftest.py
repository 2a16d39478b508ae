import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


@contextmanager
def _host():
    from tests.accounts.host import Host  # Not before pytest has loaded the shell's plugin.

    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("needs root, and a mount namespace")
    folder = Path(tempfile.mkdtemp(prefix="accounts-", dir="/tmp"))  # Only its owner can enter pytest's own.
    folder.chmod(0o755)
    host = Host(folder)
    try:
        yield host
    finally:
        host.close()
        shutil.rmtree(folder)


@pytest.fixture
def new_host(closed_world):
    """With no daemon yet."""
    with _host() as host:
        yield host


@pytest.fixture(scope="module")
def host(closed_world):
    """Its jobs run as their submitters."""
    with _host() as host:
        host.up("submitter")
        yield host


@pytest.fixture(scope="module")
def cgroups():
    """New cgroups below this process's own, with the memory and CPU controllers."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    names = [name for name in own if {"memory", "cpu"} & {*name.split(",")}] or [""]
    folders = [Path("/sys/fs/cgroup", name, own[name].lstrip("/"), f"test-{os.urandom(4).hex()}") for name in names]
    try:
        try:
            for folder in folders:
                folder.mkdir()
            if names == [""]:
                (folders[0] / "cgroup.subtree_control").write_text("+memory +cpu")
        except OSError as error:
            pytest.skip(f"needs cgroups with the memory and CPU controllers: {error}")
        yield folders
    finally:
        for each in (path for folder in folders for path, _, _ in os.walk(folder, topdown=False)):
            with suppress(OSError):
                os.rmdir(each)


@pytest.fixture(scope="module")
def limited_host(closed_world, cgroups):
    """Its jobs run as a service account, in cgroups."""
    with _host() as host:
        host.admin.env["NODEAGENT_CGROUPS"] = os.pathsep.join(map(str, cgroups))
        host.up("trainer")
        yield host
