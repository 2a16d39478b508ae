"""The library in real jobs."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import packages, wheels
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.shell import SCRIPTS
from tests.support.waiting import until

DRIVER = """
    import json, sys
    from nodeagent.workers import VirtualCluster, WorkerBuilder, WorkerGroup

    with VirtualCluster([1]) as cluster:
        for venv in sys.argv[1:]:
            with WorkerGroup(cluster, WorkerBuilder("engine.Engine"), venv=venv.strip("-") or None) as group:
                print("SEEN", json.dumps(group.get_all_worker_results(group.run_all_workers_single_data("facts"))[0]))
"""
ENGINE = """
    import importlib.util, os, sys

    import demo

    class Engine:
        def facts(self):
            extras = [name for name in ("early", "late") if importlib.util.find_spec(name)]
            built = [__import__(name).BUILT for name in extras]
            return {"code": ["OLD", demo.AGE], "built": built, "python": os.path.realpath(sys.executable)}
"""


def seen_by_workers(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line[5:]) for line in done.stdout.splitlines() if line.startswith("SEEN ")]


def edit(folder):
    for file in (folder / "engine.py", *folder.glob("**/demo/__init__.py")):
        file.write_text(file.read_text().replace("OLD", "NEW"))


def second_python(folder):
    """A copy of this one, which no search for a version finds."""
    (folder / "bin").mkdir(parents=True)
    (folder / "lib").symlink_to(Path(sys.base_prefix, "lib"))
    return str(shutil.copy(os.path.realpath(sys.executable), folder / "bin"))


def uv_with_the_tests_cache(folder):
    """With --build-env, a node gives uv a cache of its own, in which Ray is neither unpacked nor compiled."""
    command = shlex.join(["env", f"UV_CACHE_DIR={os.environ['UV_CACHE_DIR']}", find_uv_bin()])
    uv = packages.write(folder, {"uv": f'#!/bin/sh\nexec {command} "$@"\n'}) / "uv"
    uv.chmod(0o755)
    return str(uv)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.long
def test_lasting_cluster_runs_the_submitted_code_in_venvs_built_as_its_agent_builds(shell, tmp_path):
    build = 'BUILT = [os.environ.get(name) for name in ("ARCH", "CUDA_HOME", "BUILD_TOKEN")]'
    for name in ("early", "late"):
        packages.sdist(shell.cwd / "wheels", name, build=build)
    toml = '[project.optional-dependencies]\none = ["early"]\ntwo = ["late"]\n[tool.uv]\nfind-links = ["wheels"]'
    toml += """\nenvironments = ["sys_platform == 'linux'"]"""
    files = {"driver.py": DRIVER, "engine.py": ENGINE, "src/demo/__init__.py": 'AGE = "OLD"'}
    packages.project(shell.cwd, "demo", [f"ray[default]=={wheels.RAY}"], backend="uv_build", toml=toml, files=files)
    project = shell.cwd / "pyproject.toml"  # The tests have wheels for this Python alone.
    project.write_text(project.read_text().replace(">=3.11", "=={}.{}.*".format(*sys.version_info)))
    packages.lock(shell.cwd)
    python = second_python(tmp_path / "python")
    uv = uv_with_the_tests_cache(tmp_path)
    shell.up("--simulate", "1x1", env={"CUDA_HOME": "/the/nodes/cuda", "NODEAGENT_UV": uv})
    flags = ["--python", python, "--build-env", "ARCH=9", "--secret", "BUILD_TOKEN", "--group-venv", "one"]
    shell("ray", "start", "dev", "--gpus", 1, *flags, env={"BUILD_TOKEN": "sesame"})
    edit(shell.cwd)

    submit = [SCRIPTS / "ray", "job", "submit", "--working-dir", ".", "--", "python", "driver.py", "-", "one", "two"]
    seen = seen_by_workers(submit, cwd=shell.cwd, env=shell.env | shell.json("ray", "env", "dev"))
    shell("ray", "stop", "dev")

    assert [each["code"] for each in seen] == [["NEW", "NEW"]] * 3
    assert [each["python"] for each in seen] == [python] * 3
    assert seen[1]["built"] == seen[2]["built"] == [["9", "/the/nodes/cuda", "sesame"]]
    built = [json.loads(mark.read_text())["facts"]["source"] for mark in shell.home.glob("**/shared/*/ready.json")]
    assert sorted(built) == ["demo", "demo[one]", "demo[two]"]  # The prefetched one was not built again.
    later = shell("run", "--", "python", "-c", "import os, sys; print(os.path.realpath(sys.executable))")
    assert os.path.realpath(sys.executable) in later.stdout


@pytest.mark.slow
@pytest.mark.long
def test_driver_on_an_outside_head_does_not_get_the_snapshot_of_the_nodes_that_joined(fleet):
    connect = '\n    from nodeagent.workers import init_ray; init_ray(runtime_env={"working_dir": "."})'
    fleet.write({"driver.py": connect + DRIVER, "engine.py": ENGINE, "demo/__init__.py": 'AGE = "OLD"'})
    with ray_cluster(RayNode("")) as head:
        fleet("ray", "start", "extra", "--address", head.address, "--gpus", 1, env={"RAY_AUTH_TOKEN": head.token})
        edit(fleet.cwd)
        [seen] = seen_by_workers([sys.executable, "driver.py", "-"], cwd=fleet.cwd, env=os.environ | head.env)
        fleet("ray", "stop", "extra")
    assert seen["code"] == ["NEW", "NEW"]


@pytest.mark.slow
def test_init_ray_in_a_plain_job_starts_a_minimal_ray_and_leaves_no_folder(fleet, minimal_ray):
    script = """
        import json, os, ray
        from nodeagent.workers import init_ray

        init_ray()
        env = ray.get(ray.remote(num_cpus=0)(lambda: dict(os.environ)).remote())
        print(json.dumps([env["NODEAGENT_LOCAL_RAY_DIR"], env["RAY_enable_metrics_collection"]]))
    """
    fleet.write({"driver.py": script})
    output = fleet("run", "--cpus", 1, "--interpreter", minimal_ray, "--", "python", "driver.py").stdout
    folder, metrics = json.loads(next(line for line in output.splitlines() if line.startswith("[")))
    assert metrics == "0"
    until(lambda: not Path(folder).exists())
