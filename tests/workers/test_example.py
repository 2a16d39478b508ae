import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import packages, wheels
from tests.support.ray_cluster import RayNode, ray_cluster


def run(script, cluster, cwd, python=sys.executable):
    done = subprocess.run([python, script], cwd=cwd, env=os.environ | cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
def test_rl_example_on_a_cluster_with_no_agent_learns(tmp_path):
    pytest.importorskip("torch")
    code = shutil.copytree(wheels.REPO / "examples/rl", tmp_path / "rl", ignore=shutil.ignore_patterns(".*", "uv.lock"))
    project = code / "pyproject.toml"  # The tests have wheels for this Python alone.
    project.write_text(project.read_text().replace(">=3.11", "=={}.{}.*".format(*sys.version_info)))
    home = {"NODEAGENT_HOME": str(tmp_path / "home")}  # One cache for both nodes, to build PyTorch's venv once.
    with ray_cluster(RayNode("0,1", env=home), RayNode("4,5", env=home)) as cluster:
        output = run("train.py", cluster, code)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    # Without the all-reduce, rank 0's weights would improve on only a quarter of the prompts.
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.8
    assert len(list(tmp_path.glob("home/cache/venvs/shared/*/ready.json"))) == 2


DRIVER = """
    import os, shutil
    import ray
    from nodeagent.workers import Venv, VirtualCluster, WorkerBuilder, WorkerGroup, init_ray

    init_ray(runtime_env={"working_dir": "."})
    os.remove("engine.py")  # The nodes share this disk, but must not need it.
    with VirtualCluster([1, 1], max_colocated_worker_groups=2) as cluster:
        for venv in (None, Venv()):
            group = WorkerGroup(cluster, WorkerBuilder("engine.Engine"), venv=venv)
            print(ray.__version__, *group.get_all_worker_results(group.run_all_workers_single_data("facts", "GPU")))
"""
ENGINE = """
    import os, sys

    class Engine:
        async def facts(self, label):
            yield f"{label}{os.environ['CUDA_VISIBLE_DEVICES']}:{'venv-' in sys.prefix}"
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
def test_working_dir_carries_the_project_on_the_oldest_ray(tmp_path):
    uv, python = shutil.which("uv", path=os.path.dirname(sys.executable)), tmp_path / "old/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "old"], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", python, "uv", f"ray[default]=={wheels.OLDER_RAY}"], check=True)
    packages.write(next(tmp_path.glob("old/lib/*/site-packages")), {"nodeagent.pth": str(wheels.REPO)})
    files = {"driver.py": DRIVER, "engine.py": ENGINE}
    code = packages.project(tmp_path / "code", dependencies=[f"ray=={wheels.OLDER_RAY}"], files=files)
    home = {"NODEAGENT_HOME": str(tmp_path / "home")}
    with ray_cluster(RayNode("3", env=home), RayNode("6", env=home), python=python) as cluster:
        lines = run("driver.py", cluster, code, python).splitlines()
    assert f"{wheels.OLDER_RAY} GPU3:False GPU6:False" in lines
    assert f"{wheels.OLDER_RAY} GPU3:True GPU6:True" in lines
