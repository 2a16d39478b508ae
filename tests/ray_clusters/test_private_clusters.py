"""`run --ray`."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import packages, seal, wheels
from tests.support.shell import alive, finish, kill, wait_for

pytestmark = pytest.mark.slow

# Takes every GPU that the cluster has, and says what it found.
SURVEY = """
import json, os, sys, ray
ray.init({arguments})

@ray.remote(num_gpus=1, num_cpus=0)
class Actor:
    def facts(self):
        names = "NODEAGENT_NODE", "CUDA_VISIBLE_DEVICES", "HOME", "FROM_SETUP"
        return [*map(os.environ.get, names), ray.util.get_node_ip_address()]

resources = ray.cluster_resources()
actors = [Actor.remote() for _ in range(int(resources["GPU"]))]
facts = sorted(ray.get([actor.facts.remote() for actor in actors]))
print("found", json.dumps(dict(actors=facts, resources=resources, ray=ray.__version__, head=os.environ["RAY_ADDRESS"])))
"""


def survey(arguments="", then=""):
    return ["python", "-c", SURVEY.format(arguments=arguments) + then]


def found(lines):
    return json.loads(next(line for line in lines if line.startswith("found ")).removeprefix("found "))


def found_by(shell, job):
    return found(shell.wait_for_output(job, '"head"').splitlines())


def processes_of(job):
    """Its first node's."""
    return psutil.Process(job.workers[0].pid).parent().children(recursive=True)


def listening_ports(processes):
    sockets = [each for process in processes if alive(process.pid) for each in process.net_connections()]
    return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.skipif(not seal.is_sealed() or not shutil.which("strace"), reason="needs strace, and a sealed namespace")
@pytest.mark.parametrize("release", ["unknown", "known"])
def test_ray_tries_to_send_nothing_outside_and_user_code_keeps_its_home(shell, tmp_path, minimal_ray, release):
    # Without the suite's own precautions, so that only the product's are tested. The seal holds if they fail.
    (home := tmp_path / "real-home").mkdir()
    shell.env = {name: value for name, value in shell.env.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", tmp_path / "trace"]
    shell.program = [*trace, *shell.program]
    shell.write({"setup.sh": "export FROM_SETUP=yes"})
    # The one report that Ray sends with usage statistics off comes after the probes: once it is tried, they are over.
    until_reported = f"import time\nwhile 'sin_port=htons(1),' not in open('{tmp_path}/trace').read(): time.sleep(0.1)"
    flags = ["--simulate", "2x1", "--nodes", 2, "--ray", "--setup", "setup.sh"]
    if release == "unknown":  # It gets plain `ray start`, without which a minimal Ray would never report.
        later = packages.write(tmp_path / "later", {"ray-2.999.0.dist-info/METADATA": "Name: ray\nVersion: 2.999.0\n"})
        flags += ["--interpreter", minimal_ray, "--env", f"PYTHONPATH={later}"]
    else:  # The dashboard sends it, and starts when it is first asked.
        until_reported = f"import ray.util.state; ray.util.state.list_nodes(timeout=180)\n{until_reported}"

    actors = found(shell("run", *flags, *survey(then=until_reported)).stdout.splitlines())["actors"]

    assert actors == [["sim-0", "0", str(home), "yes", "127.0.0.2"], ["sim-1", "0", str(home), "yes", "127.0.0.3"]]
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    targets = {(host, int(port)) for port, host in re.findall(pattern, (tmp_path / "trace").read_text())}
    assert ("127.0.0.1", 1) in targets
    assert {host for host, _ in targets if not re.match(r"(::ffff:)?127\.|::1$", host)} == set()
    assert list(home.iterdir()) == []


def test_two_ray_versions_run_side_by_side_on_their_own_gpus_and_ports_and_a_dead_head_fails_one(
    shell, minimal_ray, older_minimal_ray, tmp_path
):
    with socket.create_server(("127.0.0.1", 4903)):
        shell.configure('[agent]\nports = "4900-4999"')
        shell.up("--simulate", "1x4")
        hold = wait_for(tmp_path / "go") + "print('still', ray.get(actors[0].facts.remote())[1])"
        flags = ["--ray", "--workers", 2, "--cpus", 3, "--grace", "1s", "--interpreter"]
        ids = [shell.submit(*flags, minimal_ray, *survey(then=hold))]
        ids += [shell.submit(*flags, older_minimal_ray, *survey("address='auto'", then=hold))]
        first, second = (found_by(shell, job) for job in ids)
    assert (first["ray"], second["ray"]) == (wheels.RAY, wheels.OLDER_RAY)
    assert [[actor[1] for actor in each["actors"]] for each in (first, second)] == [["0", "1"], ["2", "3"]]
    assert first["resources"]["CPU"] == second["resources"]["CPU"] == 6

    with shell.client() as client:
        doomed, other = (processes_of(client.status(job)) for job in ids)
    leased = [listening_ports(processes) & set(range(4900, 5000)) for processes in (doomed, other)]
    assert min(map(len, leased)) >= 3
    assert not leased[0] & leased[1]
    assert 4903 not in leased[0] | leased[1]

    [head] = [process for process in doomed if alive(process.pid) and process.name() == "gcs_server"]
    temp_dir = re.search(r"/tmp/na-\w+", " ".join(head.cmdline()))[0]
    kill(head.pid)
    assert "the Ray head died" in shell("wait", ids[0], code=1).stderr
    assert not any(alive(process.pid) for process in doomed)
    assert not os.path.exists(temp_dir)
    assert [gpu["job"] for gpu in shell.json("gpus")] == [None, None, ids[1], ids[1]]
    (tmp_path / "go").touch()
    assert "still 2" in shell("logs", "-f", ids[1]).stdout
    shell("wait", ids[1])


def test_embedded_runs_limited_to_one_gpu_each_get_their_own_gpu_and_their_own_ray(shell, nvml, minimal_ray, tmp_path):
    command = ["run", "--ray", "--interpreter", minimal_ray, *survey(then=wait_for(tmp_path / "go"))]
    runs = [shell.start(*command, env=nvml.env | {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in "01"]
    first, second = (found(run.stdout) for run in runs)
    (tmp_path / "go").touch()
    assert [[actor[1] for actor in each["actors"]] for each in (first, second)] == [["0"], ["1"]]
    assert first["head"] != second["head"]
    for run in runs:
        finish(run)


def test_cancelled_driver_can_still_reach_its_actors_on_every_node(shell, minimal_ray):
    shell.up("--simulate", "3x1")
    checkpoint = (
        "import signal, time\nstopped = []\nsignal.signal(signal.SIGTERM, lambda *_: stopped.append(1))\n"
        "print('ready')\n"
        "while not stopped: time.sleep(0.02)\nprint('saved', len(ray.get([actor.facts.remote() for actor in actors])))"
    )
    job = shell.submit("--ray", "--nodes", 3, "--interpreter", minimal_ray, *survey(then=checkpoint))
    shell.wait_for_output(job, "ready\n")
    shell("cancel", "--wait", job)
    assert "saved 3" in shell("logs", job).stdout


def test_node_that_unpacks_the_working_dir_leaves_alone_that_of_another_node_on_its_host(fleet, minimal_ray):
    driver = """
        import ray
        from pathlib import Path
        ray.init(runtime_env={"working_dir": ".", "config": {"eager_install": False}})  # Each node at its first actor.

        @ray.remote(num_gpus=1)
        class Actor:
            def save(self):
                Path("checkpoint").write_text("kept")

            def load(self):
                return Path("checkpoint").read_text()

        first = Actor.remote()
        ray.get(first.save.remote())
        second = Actor.remote()
        ray.get(second.__ray_ready__.remote())
        print(ray.get(first.load.remote()))
    """
    fleet.write({"driver.py": textwrap.dedent(driver)})
    flags = ["--ray", "--nodes", 2, "--gpus-per-node", 1, "--interpreter", minimal_ray]
    assert "kept" in fleet("run", *flags, "python", "driver.py").stdout


@pytest.mark.parametrize(
    ("version", "message"), [(None, "--ray needs Ray in the job's venv"), ("2.51.2", "Ray 2.51.2 is too old")]
)
def test_venv_without_a_usable_ray_is_told_so(fleet, version, message):
    wheel = packages.wheel(fleet.cwd, "ray" if version else "other", version or "1.0")
    fleet.write({"requirements.txt": f"./{wheel.name}"})
    stderr = fleet("run", "--ray", "echo", "started", code=2).stderr
    assert message in stderr
    assert "try: add 'ray[default]>=2.52'" in stderr


def test_group_venv_with_another_ray_fails_its_queued_job_with_both_versions_and_no_gpu(fleet):
    for version in ("2.60.0", "2.59.0"):
        packages.wheel(fleet.cwd / "links", "ray", version)
    toml = """
        optional-dependencies = {old = ["ray==2.59.0"], new = ["ray==2.60.0"]}
        [tool.uv]
        conflicts = [[{extra = "old"}, {extra = "new"}]]
        find-links = ["links"]"""
    packages.project(fleet.cwd, toml=toml)
    fleet.running("--nodes", 2, "--interpreter", sys.executable, "sleep", "inf")
    job = fleet.submit("--ray", "--extra", "new", "--group-venv", "old", "true")
    assert re.search(r"has Ray 2.59.0 on Python .*, and the job's has Ray 2.60.0", fleet("wait", job, code=2).stderr)
    assert fleet.json("status", job)["attempt"] is None


def test_job_can_import_the_library_without_the_daemons_dependencies(minimal_ray, fleet):
    assert subprocess.run([minimal_ray, "-c", "import nodeagent"], cwd="/", capture_output=True).returncode == 1
    program = "import sys; from nodeagent import WorkerGroup, init_ray; print({'grpc', 'pynvml'} & set(sys.modules))"
    assert fleet("run", "--interpreter", minimal_ray, "python", "-c", program).stdout == "set()\n"
