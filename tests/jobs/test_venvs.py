"""Venvs, as jobs on a fleet get them."""

import os
import shlex
import sys

import psutil
import pytest
from uv import find_uv_bin

from tests.support import packages
from tests.support.shell import alive, finish, kill, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SHOW = ["python", "-c", "import dep; print(dep.VERSION)"]


@pytest.fixture
def links(shell, tmp_path):
    """The nodes' only index, with dep 1.0 and 2.0."""
    for version in ("1.0", "2.0"):
        packages.wheel(tmp_path / "links", "dep", version)
    shell.env["UV_FIND_LINKS"] = str(tmp_path / "links")
    return tmp_path / "links"


@pytest.fixture
def uv_calls(shell, tmp_path):
    """Every command line that the nodes give uv."""
    (calls := tmp_path / "calls").touch()
    stub = packages.write(
        tmp_path, {"uv": f'#!/bin/sh\necho "$@" >> {calls}\nexec {shlex.quote(find_uv_bin())} "$@"\n'}
    )
    (stub / "uv").chmod(0o755)
    shell.env["NODEAGENT_UV"] = str(stub / "uv")
    return lambda: calls.read_text().splitlines()


def locked_project(shell, dependencies, **options):
    packages.project(shell.cwd, dependencies=dependencies, **options)
    packages.lock(shell.cwd, env=shell.env)


def built_on(shell, job):
    return [node["name"] for node in shell.json("status", job)["nodes"] if node["venv_built"]]


def test_many_workers_and_jobs_cause_one_build_per_node_and_none_when_warm(shell, links, uv_calls):
    locked_project(shell, ["dep==1.0"])
    shell.up("--simulate", "2x8")
    jobs = [shell.submit("--nodes", 2, "--gpus-per-node", 4, *SHOW) for _ in range(2)]
    shell("wait", *jobs)
    assert sorted(node for job in jobs for node in built_on(shell, job)) == ["sim-0", "sim-1"]
    assert len([call for call in uv_calls() if "--compile-bytecode" in call]) == 2
    assert [(venv["node"], venv["source"]) for venv in shell.json("venv", "list")] == [
        ("sim-0", "demo"),
        ("sim-1", "demo"),
    ]
    cold = uv_calls()
    assert shell("run", "--nodes", 2, *SHOW).stdout.count("1.0") == 16
    assert uv_calls() == cold


def test_impossible_pin_fails_once_with_the_resolvers_message_and_starts_no_rank(shell, links, uv_calls):
    shell.write({"requirements.txt": "dep==9.9"})
    shell.up("--simulate", "2x4")
    result = shell("run", "--nodes", 2, "echo", "started", code=1)
    assert result.stdout == ""
    assert "first failure, on sim-0: uv could not" in result.stderr
    assert result.stderr.count("no version of dep==9.9") == 1
    assert len([call for call in uv_calls() if call.startswith("pip compile")]) == 1


def test_unlocked_dependencies_are_resolved_once_for_all_nodes(shell, links, tmp_path):
    packages.wheel(tmp_path / "newer", "dep", "3.0")
    shell.write({"requirements.txt": "dep"})
    shell.up("--simulate", "2x1")
    kill(shell.up()["sim-1"])
    shell.up(env={"UV_FIND_LINKS": f"{links},{tmp_path / 'newer'}"})
    assert sorted(shell("run", "--nodes", 2, *SHOW).stdout.splitlines()) == ["[rank 0] 2.0", "[rank 1] 2.0"]


def test_stale_lockfile_is_refused(shell, links):
    locked_project(shell, ["dep==1.0"])
    packages.project(shell.cwd, dependencies=["dep==2.0"])
    stderr = shell("run", "--simulate", "1x1", *SHOW, code=2).stderr
    assert "uv.lock is stale" in stderr
    assert "try: uv lock" in stderr


def test_new_code_is_a_cache_hit_and_new_dependencies_leave_a_running_job_alone(shell, links, tmp_path):
    source = "def main():\n    import dep\n    print('{}', dep.VERSION)\n"
    toml = '[project.scripts]\ntrain = "demo:main"'
    locked_project(
        shell, ["dep==1.0"], backend="uv_build", toml=toml, files={"src/demo/__init__.py": source.format("old")}
    )
    shell.write({".gitignore": "uv.lock"})
    shell.up("--simulate", "1x2")
    running = shell.running("python", "-c", f"{wait_for(tmp_path / 'go')}import demo; demo.main()")

    shell.write({"src/demo/__init__.py": source.format("new")})
    assert shell("run", "--name", "edited", "uv", "run", "train").stdout == "new 1.0\n"
    assert built_on(shell, "edited") == []

    locked_project(
        shell, ["dep==2.0"], backend="uv_build", toml=toml, files={"src/demo/__init__.py": source.format("new")}
    )
    result = shell("run", "--shell", "uv run train")
    assert (result.stdout, "sim-0: building the venv of demo" in result.stderr) == ("new 2.0\n", True)
    (tmp_path / "go").touch()
    assert shell("logs", "-f", running.id).stdout == "old 1.0\n"


def test_killed_build_is_rebuilt_cleanly(shell, links, tmp_path):
    build = f"open('{tmp_path}/pid', 'w').write(str(os.getpid()))\n{wait_for(tmp_path / 'go')}"
    packages.sdist(links, "slow", build=build)
    shell.write({"requirements.txt": "slow"})
    shell.up("--simulate", "1x1")
    job = shell.submit("python", "-c", "import slow")
    backend = psutil.Process(int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())))
    assert backend.nice() == min(os.nice(0) + 10, 19)
    kill(next(parent.pid for parent in backend.parents() if parent.name() == "na-supervisor"))
    assert "on sim-0: the process that prepares the job died" in shell("wait", job, code=1).stderr
    assert not alive(backend.pid)
    assert shell.json("venv", "list") == []
    (tmp_path / "go").touch()
    shell("run", "python", "-c", "import slow")


def test_builds_get_build_env_and_secrets_and_their_errors_hide_the_secret(shell, links):
    packages.sdist(links, "picky", build="raise SystemExit(os.environ['ARCH'] + ' with ' + os.environ['TOKEN'])")
    shell.write({"requirements.txt": "picky"})
    flags = ["--simulate", "1x1", "--build-env", "ARCH=sm90", "--secret", "TOKEN"]
    assert "sm90 with ***" in shell("run", *flags, "true", env={"TOKEN": "canary-7f3"}, code=1).stderr


def test_existing_interpreter_runs_without_uv_and_a_node_that_lacks_it_is_named(shell, links, uv_calls):
    packages.project(shell.cwd, dependencies=["dep"])
    shell.up("--simulate", "1x1")
    out = shell("run", "--interpreter", sys.executable, "python", "-c", "import sys; print(sys.prefix)").stdout
    assert out == f"{sys.prefix}\n"
    result = shell("run", "--interpreter", "/opt/vendor/bin/python", "echo", "started", code=1)
    assert "on sim-0: the interpreter /opt/vendor/bin/python" in result.stderr
    assert (result.stdout, uv_calls()) == ("", [])


EXTRAS = '[project.optional-dependencies]\none = ["dep==1.0"]\nplain = []\nbroken = ["broken"]'


@pytest.fixture
def with_extras(shell, links):
    packages.sdist(links, "broken", build="raise SystemExit('no compiler')")
    locked_project(shell, [], toml=EXTRAS)


def test_prefetch_builds_each_extra_on_the_chosen_nodes_and_carries_on_past_a_failure(shell, with_extras):
    shell.up("--simulate", "2x1")
    result = shell("venv", "prefetch", "--extra", "broken", "--extra", "one", "--node", "sim-1", code=1)
    assert [line.split()[2:] for line in result.stdout.splitlines()[1:]] == [
        ["broken", "sim-1", "failed"],
        ["one", "sim-1", "built"],
    ]
    assert "no compiler" in result.stderr
    again = shell.json("venv", "prefetch", "--extra", "one")
    assert [(each["node"], each["state"]) for each in again] == [("sim-0", "built"), ("sim-1", "cached")]
    shell("run", "--name", "warm", "--nodes", 2, "--extra", "one", *SHOW)
    assert built_on(shell, "warm") == []
    assert "try: sim-1" in shell("venv", "prefetch", "--node", "sim-11", code=2).stderr


def test_prefetch_here_needs_no_fleet_and_warms_this_machines_agent(shell, with_extras):
    assert [each["state"] for each in shell.json("venv", "prefetch", "--here", "--extra", "one,plain")] == ["built"]
    result = shell("run", "--gpus", 0, "--extra", "one", "--extra", "plain", *SHOW)
    assert (result.stdout, "building" in result.stderr) == ("1.0\n", False)


def test_queued_jobs_venvs_are_built_while_it_waits_and_a_bad_one_fails_it_without_a_gpu(shell, with_extras):
    shell.up("--simulate", "1x1")
    blocker = shell.running("--interpreter", sys.executable, "sleep", "inf")
    good, bad = shell.submit("--group-venv", "one", "true"), shell.submit("--group-venv", "broken", "true")
    assert "no compiler" in shell("wait", bad, code=1).stderr
    assert shell.json("status", bad)["attempt"] is None
    assert shell.json("status", good)["state"] == "queued"
    assert {venv["source"] for venv in shell.json("venv", "list")} == {"demo", "demo[one]"}
    shell("cancel", blocker.id)
    shell("wait", good)
    assert built_on(shell, good) == []


def test_node_builds_two_venvs_at_a_time(shell, links, tmp_path):
    shell.up("--simulate", "1x3")
    runs = []
    for name in ("first", "second", "third"):
        packages.sdist(links, name, build=wait_for(tmp_path / "go"))
        shell.write({f"{name}.txt": name})
        runs.append(shell.start("run", "--requirements", f"{name}.txt", "true"))
        news = next(line for line in runs[-1].stderr if "building the venv" in line or "waiting for other" in line)
        assert ("waiting" in news) == (name == "third")
    (tmp_path / "go").touch()
    for run in runs:
        finish(run)
