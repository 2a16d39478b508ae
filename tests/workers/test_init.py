"""`init_ray` looks at every process of the host, so these tests run their drivers where they can see no others."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.support import seal, wheels
from tests.support.ray_cluster import NO_PRESTART_ENV

DRIVER = """
    import json, os, signal, sys
    import ray
    from nodeagent.workers import VirtualCluster, WorkerBuilder, WorkerGroup, init_ray

    class Worker:
        def env(self):
            return dict(os.environ)

    def on_term(*_):
        print("handled", flush=True)

    signal.signal(signal.SIGTERM, on_term)
    init_ray(os.environ.get("LOG_DIR"))
    init_ray()
    cluster = VirtualCluster([1])
    group = WorkerGroup(cluster, WorkerBuilder("__main__.Worker"), env_vars=json.loads(os.environ.get("ASKED", "{}")))
    [env] = ray.get(group.run_all_workers_single_data("env"))
    print(json.dumps({"cluster": ray.get_runtime_context().gcs_address, "worker": env}), flush=True)
    sys.stdin.read()
    ray.shutdown()
    assert group.shutdown("env") and cluster.shutdown() and not ray.is_initialized()
"""
PRELUDE = """
    import json, os, signal, subprocess, sys
    from pathlib import Path
    from tests.support.ray_cluster import RayNode, ray_cluster
    from tests.support.shell import alive
    from tests.support.waiting import until

    class Driver:
        def __init__(self, *launcher, **env):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen([*launcher, sys.executable, "driver.py"], env=os.environ | env, **pipes)

        def report(self):
            return json.loads(next(line for line in self.process.stdout if line.startswith("{")))

        def finish(self):
            self.process.stdin.close()
            assert self.process.wait() == 0

    def count(program):
        return subprocess.run(["pgrep", "-cx", "-r", "R,S,D", program], capture_output=True, text=True).stdout.strip()
"""


@pytest.fixture
def home(tmp_path):
    """With none of the files that keep the other tests' Ray quiet."""
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def alone(tmp_path, home):
    if not (sealed := seal.prefix()):
        pytest.skip("this user cannot make a namespace")

    def run(scenario):
        (tmp_path / "driver.py").write_text(textwrap.dedent(DRIVER))
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": str(home), "PYTHONPATH": str(wheels.REPO), "RAY_TMPDIR": str(tmp_path), **NO_PRESTART_ENV}
        script = textwrap.dedent(PRELUDE) + textwrap.dedent(scenario)
        # The end of the namespace gives a local cluster no time to remove its folder.
        with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as env["TMPDIR"]:
            done = subprocess.run([*sealed, sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True)
            logs = Path(env["TMPDIR"]).glob("*/r/session_2*/logs/ray_process_exit.log")
            assert done.returncode == 0, done.stderr.decode() + "".join(map(Path.read_text, logs))

    return run


@pytest.mark.slow
@pytest.mark.long
def test_local_cluster_keeps_signal_handlers_home_and_logs_and_ends_with_a_killed_driver(alone, home, tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("127.0.0.2:1")  # Left by a cluster that is gone.
    logs = tmp_path / ("too-long-for-a-socket-" * 5)
    alone(f"""
        driver = Driver(CUDA_VISIBLE_DEVICES="3", SLURM_PROCID="0", PMIX_RANK="0", MINE="kept", LOG_DIR={str(logs)!r})
        worker = driver.report()["worker"]
        assert (worker["CUDA_VISIBLE_DEVICES"], worker["MINE"], worker["HOME"]) == ("3", "kept", os.environ["HOME"])
        assert worker["RAY_AUTH_MODE"] == "token" and not worker.keys() & {{"SLURM_PROCID", "PMIX_RANK"}}
        driver.process.terminate()
        assert "handled\\n" in driver.process.stdout
        driver.process.kill()
        until(lambda: count("raylet") == count("gcs_server") == "0")
        until(lambda: not Path(worker["NODEAGENT_LOCAL_RAY_DIR"]).exists())
    """)
    assert list(home.iterdir()) == []
    assert list(logs.glob("session_2*/logs/raylet.out"))


@pytest.mark.slow
@pytest.mark.long
def test_local_cluster_that_dies_leaves_its_logs(alone):
    alone("""
        import psutil
        driver = Driver(CUDA_VISIBLE_DEVICES="0")
        folder = Path(driver.report()["worker"]["NODEAGENT_LOCAL_RAY_DIR"])
        [keeper] = [child for child in psutil.Process(driver.process.pid).children() if str(folder) in child.cmdline()]
        next(each for each in keeper.children(recursive=True) if each.name() == "gcs_server").kill()
        until(lambda: not alive(keeper.pid))
        assert "gcs_server" in (folder / "r/session_latest/logs/ray_process_exit.log").read_text()
    """)


@pytest.mark.slow
@pytest.mark.long
def test_local_cluster_is_shared_for_the_same_gpus_only_and_outlives_its_starter(alone):
    alone("""
        first, second = Driver(CUDA_VISIBLE_DEVICES="0,1"), Driver(CUDA_VISIBLE_DEVICES="1,0")
        one, two = first.report(), second.report()
        assert one["cluster"] == two["cluster"]
        assert {one["worker"]["CUDA_VISIBLE_DEVICES"], two["worker"]["CUDA_VISIBLE_DEVICES"]} == {"0", "1"}

        other = Driver(CUDA_VISIBLE_DEVICES="2")
        three = other.report()
        assert three["cluster"] != one["cluster"] and three["worker"]["CUDA_VISIBLE_DEVICES"] == "2"
        assert count("raylet") == "2"
        other.finish()
        until(lambda: count("raylet") == "1")

        first.finish()
        last = Driver(CUDA_VISIBLE_DEVICES="0,1")
        assert last.report()["cluster"] == one["cluster"]
        second.finish()
        last.finish()
        until(lambda: count("raylet") == "0")
    """)


@pytest.mark.slow
@pytest.mark.long
def test_process_that_reconnects_with_other_gpus_gets_a_new_cluster_and_can_return_to_the_first(alone):
    alone("""
        import ray
        from nodeagent.workers import init_ray

        seen = []
        for gpus in ("0", "1,2", "0"):
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
            init_ray()
            seen.append((ray.get_runtime_context().gcs_address, ray.cluster_resources()["GPU"]))
            ray.shutdown()
        assert seen[0] == seen[2] and [gpus for _, gpus in seen] == [1, 2, 1]
    """)


@pytest.mark.slow
@pytest.mark.long
def test_external_cluster_is_reused_whatever_the_gpus_and_its_launchers_variables_stay_out(alone):
    alone("""
        launcher = {"SLURM_PROCID": "0", "OMPI_MCA_btl": "theirs", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        with ray_cluster(RayNode(cpus=0), RayNode("5", env=launcher)) as cluster:
            token = {name: value for name, value in cluster.env.items() if "AUTH" in name}
            uv_run = [Path(sys.executable).with_name("uv"), "run", "--no-project", "--python", sys.executable]
            driver = Driver(*uv_run, CUDA_VISIBLE_DEVICES="0", ASKED='{"OMPI_MCA_btl": "mine"}', **token)
            seen = driver.report()
            driver.finish()
        assert seen["cluster"] == cluster.address and seen["worker"]["CUDA_VISIBLE_DEVICES"] == "5"
        assert [seen["worker"].get(name) for name in launcher] == [None, "mine", None]
        assert "UV" not in seen["worker"]  # Ray did not start the worker with a `uv run` of its own.
    """)


@pytest.mark.slow
@pytest.mark.long
def test_local_cluster_beside_a_jobs_private_one_is_new_and_contacts_nothing_outside(alone, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    alone("""
        with ray_cluster(RayNode("0", env={"NODEAGENT_JOB_ID": "1"})) as private:
            strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", "connections"]
            driver = Driver(*strace, CUDA_VISIBLE_DEVICES="1")
            assert driver.report()["cluster"] != private.address
            driver.finish()
    """)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "connections").read_text()))
    assert addresses
    assert {each for each in addresses if not re.match(r"(::ffff:)?127\.|::1$", each)} == set()


def test_address_of_the_jobs_api_is_refused_with_the_way_to_use_it():
    script = "from nodeagent.workers import init_ray; init_ray()"
    env = {**os.environ, "RAY_ADDRESS": "http://127.0.0.1:1"}
    assert (
        "ray job submit"
        in subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True).stderr
    )
