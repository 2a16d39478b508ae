"""Ray starts on a host where its own processes take longer to import than Ray allows."""

import os
import subprocess
import sys

import pytest

from tests.support import wheels
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.shell import _python_with

# A raylet gives its agents 15 s.
COLD_DISK = """
import sys, time
if any(word.endswith(("dashboard/agent.py", "runtime_env/agent/main.py")) for word in sys.orig_argv):
    open(__file__ + ".met", "a").write("x")
    time.sleep(17)
"""
DRIVER = """
import os, ray
ray.init()
print(ray.get(ray.remote(runtime_env={"env_vars": {"A": "served"}})(lambda: os.environ["A"]).remote()))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "version",
    [wheels.RAY, *(pytest.param(each, marks=pytest.mark.long) for each in (wheels.MIDDLE_RAY, wheels.OLDER_RAY))],
)
def test_node_comes_up_though_its_agents_are_slow(tmp_path, version):
    python = sys.executable if version == wheels.RAY else _python_with(tmp_path / "venv", f"ray[default]=={version}")
    (tmp_path / "sitecustomize.py").write_text(COLD_DISK)
    with ray_cluster(RayNode(env={"PYTHONPATH": str(tmp_path)}), python=python) as cluster:
        assert "served" in subprocess.check_output([python, "-c", DRIVER], env=os.environ | cluster.env, text=True)
    assert (tmp_path / "sitecustomize.py.met").read_text() == "xx"
