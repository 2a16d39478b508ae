import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from uv import find_uv_bin

from tests.hosts.machines import booted
from tests.support import debian, seal, wheels
from tests.support.shell import finish

PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
SITE = f"lib/{PYTHON}/site-packages"

# What the docs' `pip install` leaves behind, for two releases. The packages themselves are mounted.
PROVISION = f"""
for venv in /opt/nodeagent/old /opt/nodeagent/new /opt/ray; do
    mkdir -p $venv/bin
    ln -s /usr/bin/python3 $venv/bin/python
    echo 'home = /usr/bin' > $venv/pyvenv.cfg
done
for venv in /opt/nodeagent/*; do
    sed "1c #!$venv/bin/python" $venv/{SITE}/bin/nodeagent > $venv/bin/nodeagent
    chmod +x $venv/bin/nodeagent
    ln -s ../{SITE}/bin/uv $venv/bin/uv
done
ln -s /opt/nodeagent/old/bin/nodeagent /usr/local/bin/nodeagent

useradd --create-home --uid 1500 alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/alice
mkdir /dev/infiniband
for device in /dev/nvidia0 /dev/nvidiactl /dev/infiniband/uverbs0; do mknod --mode 666 $device c 1 3; done
"""


@pytest.fixture(scope="module")
def machines(closed_world, tmp_path_factory, request):
    """`head` at 10.77.0.1 and `other` at 10.77.0.2, with nodeagent's wheel installed and alice as their admin."""
    root = debian.root()
    if missing := [program for program in ("systemd-nspawn", "nft") if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    if not seal.is_sealed():
        pytest.skip("needs to make namespaces")
    if not (root / "usr/bin" / PYTHON).exists():
        pytest.skip(f"the wheels are for {PYTHON}, which is not Debian's")

    folder = tmp_path_factory.mktemp("machines")
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--target", folder / "site", wheels.REPO]
    subprocess.run([find_uv_bin(), *install], check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "site/nodeagent"], check=True)
    shared = {f"/opt/nodeagent/{release}/{SITE}": folder / "site" for release in ("old", "new")}
    shared[f"/opt/ray/{SITE}"] = request.getfixturevalue("minimal_ray").parents[1] / SITE
    with ExitStack() as stack:
        head, other = (stack.enter_context(booted(name, root, folder / name, shared)) for name in ("head", "other"))
        head.wire_to(other, "10.77.0.1", "10.77.0.2")
        for process in [machine.start(PROVISION) for machine in (head, other)]:
            finish(process)
        yield head, other
        for machine in (head, other):
            (folder / f"{machine.name}.journal").write_text(machine("journalctl").stdout)
