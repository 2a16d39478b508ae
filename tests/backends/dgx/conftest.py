import os
import sys

import pytest

from tests.backends.dgx_world import world as make_world
from tests.support import packages, seal

# `ray start`, as far as the pods can tell: it says how it was called, and leaves processes with Ray's names.
FAKE_RAY = """
    import os, shutil, socket, subprocess, sys, tempfile

    def main():
        print(*sys.argv)
        ports = [socket.create_server(("", 6379)).detach()] if "--head" in sys.argv else []
        for name in ["raylet", "gcs_server"][: 1 + len(ports)]:
            os.symlink(shutil.which("sleep"), path := f"{tempfile.mkdtemp()}/{name}")
            subprocess.Popen([path, "inf"], pass_fds=ports)
"""


@pytest.fixture
def tls():
    return None


@pytest.fixture
def world(tmp_path, tls):
    if not seal.is_sealed():
        pytest.skip("the stand-in's pods need namespaces")
    image = packages.write(tmp_path / "image", {"ray/__init__.py": "", "ray/scripts/scripts.py": FAKE_RAY})
    for name in ("python", "python3"):
        (image / name).symlink_to(os.path.realpath(sys.executable))  # Outside any venv: the standard library alone.
    with make_world(tmp_path / "world", image / "python", tls) as world:
        world.tenant.image.env["PYTHONPATH"] = str(image)
        yield world


@pytest.fixture
def tenant(world):
    return world.tenant
