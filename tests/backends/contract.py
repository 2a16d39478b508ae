"""What every executor promises. A Ray start costs seconds, so each test checks all that one start can show.

Each `test_contract_BACKEND.py` imports all of this, so that the backends can go to different workers.
"""

import json
import os
import re
import shutil
import sys
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from nodeagent import JobState, NotFoundError, RayCluster, RayJob, RefusedError
from tests.support import packages, wheels
from tests.support.shell import Shell
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FACTS = """
    import json, os, sys
    import ray
    from nodeagent import VirtualCluster

    def facts():
        return {"ready": os.environ.get("READY"), "color": os.environ.get("COLOR"), "venv": sys.prefix}

    ray.init()
    on_gpu = ray.get(ray.remote(num_gpus=1)(facts).remote())
    found = {"driver": facts(), "worker": on_gpu, "gpus": ray.cluster_resources()["GPU"], "files": sorted(os.listdir())}
    print("facts:", json.dumps(found | {"arguments": sys.argv[1:]}))
    sys.exit(7)
"""
AWKWARD = "it's $(HOME) `x` é"


def facts_in(output):
    return json.loads(re.search(r"^facts: (.*)", output, re.MULTILINE)[1])


def ended(job):
    status = job.wait(timeout=400)
    assert status.reason
    assert job.status().state is status.state
    return status.state, status.exit_code


@pytest.fixture(scope="module")
def world(request, closed_world, tmp_path_factory):
    with request.module.backend.world(tmp_path_factory.mktemp("world"), Path(sys.executable)) as world:
        yield world


@pytest.fixture
def user(world, tmp_path):
    """A shell whose config has the target `there`."""
    home = Path(os.environ.get("NODEAGENT_HOME", tmp_path / "home"))
    with closing(Shell(home, tmp_path / "project")) as shell:
        shell.configure(world.target_toml("there"))
        yield shell


@contextmanager
def running(cluster, **options):
    try:
        assert cluster.start(timeout=300, **options).state is JobState.RUNNING
        yield cluster
    finally:
        cluster.stop()


def test_unknown_names_are_not_found_and_a_dry_run_makes_nothing(world, tmp_path):
    job, cluster = RayJob("nothing", world.executor()), RayCluster("nothing", world.executor())
    code = packages.write(tmp_path, {"train.py": "print(1)"})
    for plan in (job.start("python train.py", code, dryrun=True), cluster.start(dryrun=True)):
        assert {type(each) for each in plan} == {dict}
        assert json.loads(json.dumps(plan)) == plan
    for call in (job.status, job.logs, job.wait, job.stop, cluster.status, cluster.port_forward):
        with pytest.raises(NotFoundError, match=r"there is no (job|cluster) named nothing"):
            call()
    with pytest.raises(NotFoundError, match="there is no cluster named nothing"):
        RayJob("homeless", world.executor(), cluster_name="nothing").start("true", code)
    cluster.stop()


def test_failing_pre_ray_command_ends_the_job_and_the_name_then_serves_one_that_gets_all_it_asked_for(world, tmp_path):
    files = {"facts.py": FACTS, ".gitignore": "ignored.bin", "ignored.bin": "", "excluded.log": ""}
    code = packages.write(tmp_path, files)
    job = RayJob("facts", world.executor())
    job.start("echo $((6 * 7))th", code, pre_ray_start_commands=["echo no-$((1 + 1)); (exit 9)", "true"])
    assert ended(job) == (JobState.FAILED, 9)
    assert "no-2" in job.logs()
    assert "42th" not in job.logs()

    started = job.start(
        'python facts.py "$READY"',
        code,
        runtime_env_yaml="env_vars: {COLOR: red}\nexcludes: ['*.log']",
        pre_ray_start_commands=["export READY='it'\\''s $(HOME) `x` é'", "cd /"],
    )
    assert (started.name, started.exit_code) == ("facts", None)
    later = RayJob("facts", world.executor())
    with pytest.raises(RefusedError, match="a job named facts already exists"):
        later.start("true", code)
    with pytest.raises(TimeoutError):
        later.wait(timeout=0.1)
    facts = facts_in(later.logs(follow=True))
    assert ended(later) == (JobState.FAILED, 7)
    for process in (facts["driver"], facts["worker"]):
        assert (process["ready"], process["color"]) == (AWKWARD, "red")
    assert (facts["gpus"], facts["arguments"]) == (2, [AWKWARD])
    assert set(facts["files"]) & files.keys() == {"facts.py", ".gitignore"}
    later.stop()
    assert (later.status().exit_code, facts_in(later.logs())) == (7, facts)


@pytest.mark.long
def test_cluster_serves_jobs_and_forwards_until_it_is_stopped(world, user):
    code = user.write({"facts.py": FACTS})
    with running(RayCluster("shared", world.executor()), pre_ray_start_commands=["export READY=yes"]):
        cluster = RayCluster("shared", world.executor())
        with pytest.raises(RefusedError, match="a cluster named shared already exists"):
            cluster.start()
        forward = cluster.port_forward(0, 8265)
        headers = {"Authorization": f"Bearer {token}"} if (token := cluster.token()) else {}

        def ask(url):
            return json.load(urllib.request.urlopen(urllib.request.Request(f"{url}/api/version", headers=headers)))

        assert [ask(forward.url)["ray_version"] for _ in range(2)] == [wheels.RAY] * 2
        variables = user.json("ray", "env", "shared", "--target", "there")
        assert ask(variables["RAY_API_SERVER_ADDRESS"])["ray_version"] == wheels.RAY

        RayJob("guest", world.executor(), "shared").start("python facts.py", code, "env_vars: {COLOR: blue}")
        sleeper = RayJob("sleeper", world.executor(), cluster_name="shared")
        sleeper.start("echo $NAP; sleep inf", None, pre_ray_start_commands=["export NAP=nap-$((1 + 1))"])
        guest = RayJob("guest", world.executor())
        facts = facts_in(guest.logs(follow=True))
        assert ended(guest) == (JobState.FAILED, 7)
        assert (facts["gpus"], facts["worker"]["ready"], facts["worker"]["color"]) == (2, "yes", "blue")
        until(lambda: "nap-2" in sleeper.logs() and sleeper.status().state is JobState.RUNNING, timeout=120)
        sleeper.stop()
        assert ended(sleeper) == (JobState.CANCELLED, 143)
        assert cluster.status().state is JobState.RUNNING
        assert {"shared", "guest", "sleeper"} <= {each.name for each in world.executor().list_all()}

        cluster.stop()
        with pytest.raises(NotFoundError):
            cluster.status()
        with pytest.raises(OSError, match="refused"):
            ask(forward.url)


def test_job_from_the_command_line_is_listed_and_cancelled(user):
    target = ["--target", "there"]
    job = user.submit(*target, "--nodes", 1, "--name", "idle", "--", "sleep", "inf")
    [listed] = [each for each in user.json("jobs", *target) if each["id"] == job]
    assert listed.keys() >= {"id", "name", "user", "state", "reason", "exit_code", "attempt"}
    user("cancel", "--wait", "idle", *target)
    user("wait", job, *target, code=143)
    status = user.json("status", job, *target)
    assert (status["name"], status["state"], status["failure"]) == ("idle", "cancelled", None)
    assert job not in user("jobs", *target).stdout
    assert [each["id"] for each in user.json("jobs", "--state", "cancelled", "--name", "id*", *target)] == [job]


@pytest.mark.long
def test_worker_group_example_trains_in_its_locked_venv(user):
    pytest.importorskip("torch")
    ignored = shutil.ignore_patterns(".*", "uv.lock")
    shutil.copytree(wheels.REPO / "examples/rl", user.cwd, dirs_exist_ok=True, ignore=ignored)
    project = user.cwd / "pyproject.toml"  # The tests have wheels for this Python alone.
    project.write_text(project.read_text().replace(">=3.11", "=={}.{}.*".format(*sys.version_info)))
    packages.lock(user.cwd)
    user.write({"setup.sh": "export GREETING=hello"})
    check = 'echo "$GREETING, $A, ${#KEY}"; python -c "import pytest" 2> /dev/null || python train.py'
    flags = ["--target", "there", "--name", "train", "--setup", "setup.sh", "--env", "A=b", "--secret", "KEY"]
    flags += ["--nodes", 1, "--gpus-per-node", 2, "--shell", "--", check]
    secret = {"KEY": "hunter2-" * 3}
    assert secret["KEY"] not in user("run", "--dry-run", *flags, env=secret).stdout
    output = user("run", *flags, env=secret).stdout
    assert "hello, b, 24" in output
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.8
    assert "step 19" in user("logs", "train", "--target", "there").stdout
