import math
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from nodeagent.agent.assignment import NodeSettings
from nodeagent.agent.sweeper import sweep
from nodeagent.raynode import ray_temp_dir
from nodeagent.venvs import lease
from nodeagent.venvs.cache import VenvCache
from nodeagent.venvs.discover import discover
from nodeagent.venvs.errors import BuildError
from tests.support.packages import project, sdist, wheel, write
from tests.support.waiting import until
from tests.venvs.node import Gate, Job, Node, contents

pytestmark = pytest.mark.slow

MB = 1 << 20
DAY = 86_400
ROOMY = 1000 * MB
NEVER = math.inf

# Prunes, and is killed just before it removes the Nth of the files that the venv and uv's cache share.
KILLED_PRUNE = """
import os, sys
from pathlib import Path
from nodeagent.venvs.cache import VenvCache

folder, left = Path(sys.argv[1]), int(sys.argv[2])

def count(event, arguments):
    global left
    if event == "os.remove" and str(arguments[0]).endswith(".dat") and not (left := left - 1):
        os.kill(os.getpid(), 9)

sys.addaudithook(count)
VenvCache(folder / "venvs", folder / "uv-cache", {}).prune(0, 0)
"""


@pytest.fixture
def node(tmp_path, index):
    """With a uv cache of its own."""
    node = Node(tmp_path / "node")
    del node.settings["UV_CACHE_DIR"]
    return node


@pytest.fixture
def start(node, code, index):
    """Prepares a job whose venv holds the named packages, of 1 MB each."""

    def start(*names, **flags):
        for name in names:
            if not any(index.glob(f"{name}-*")):
                wheel(index, name, files={f"{name}-{half}.dat": "x" * (MB // 2) for half in "ab"})
        return node.job(write(code, {"requirements.txt": "\n".join(names)}), **flags)

    return start


@pytest.fixture
def settings(node):
    folder = str(node.folder)
    return NodeSettings("node", "127.0.0.1", f"{folder}/state", folder, f"{folder}/uv-cache", (1, 2))


def end(job):
    shutil.rmtree(job.code.parent)
    return job


def keys(venvs):
    return [venv.key for venv in venvs]


def disk_use(node):
    du = subprocess.check_output(["du", "-scB1", node.folder / "venvs", node.folder / "uv-cache"])
    return int(du.split()[-2])


def downloads(node):
    return sorted(path.name.removesuffix("-a.dat") for path in node.folder.glob("**/archive-*/*/*-a.dat"))


def job_cache(node, job, size=0):
    return write(node.folder / "jobs" / job.venv.key, {"kernel": "x" * size})


def test_over_budget_the_least_recently_used_idle_venv_goes_with_its_download_and_the_one_in_use_stays(node, start):
    oldest, middle, newest = start("one"), end(start("two")), end(start("three"))
    budget = 3 * MB  # For two venvs and their small change, if a file that uv's cache shares counts once.
    assert disk_use(node) > budget

    assert keys(node.cache.prune(budget, NEVER)) == [middle.venv.key]

    assert set(keys(node.cache.list())) == {oldest.venv.key, newest.venv.key}
    assert (downloads(node), disk_use(node) <= budget) == (["one", "three"], True)
    assert oldest.importable("one") == ["one"]
    assert node.cache.prune(budget, NEVER) == []
    again = start("two")
    assert (again.venv.built, again.importable("two")) == (True, ["two"])


def test_later_venv_still_shares_files_with_one_that_outlived_an_eviction(node, start):
    first = start("common")
    end(start("common", "other"))
    node.cache.prune(0, NEVER)
    assert downloads(node) == ["common"]
    assert os.path.samefile(first.value("common.__file__"), start("common", "third").value("common.__file__"))


def test_age_counts_from_the_last_time_that_a_venv_was_seen_in_use(node, start):
    stale, long_run = end(start("one")), start("two")
    for record in [*node.folder.glob("venvs/*/*/ready.json"), *node.folder.glob("venvs/claims/*")]:
        os.utime(record, (0, time.time() - 40 * DAY))
    assert node.cache.prune(ROOMY, 50 * DAY) == []
    end(long_run)
    assert keys(node.cache.prune(ROOMY, 30 * DAY)) == [stale.venv.key]


def test_budget_of_nothing_spares_a_running_project_and_leaves_nothing_once_it_ends(node, code):
    job = node.job(project(code, "demo", ["alpha"], backend="uv_build"), build_env={"ARCH": "9.0"})
    assert node.cache.prune(0, 0) == []
    node.uv_calls()
    assert (end(node.job(code, build_env={"ARCH": "9.0"})).venv.built, node.uv_calls()) == (False, [])
    end(job)
    assert keys(node.cache.prune(0, NEVER)) == [job.venv.key]
    assert list(node.folder.glob("venvs/*/*")) == list(node.folder.glob("venvs/slots/*"))


def test_uv_cache_is_left_alone_while_a_jobs_uv_runs_on_it(node, code, start):
    end(start("one"))
    job = node.job(write(code, {"requirements.txt": "alpha"}))
    command = [f"{job.venv.path[1]}/uv", "run", "--no-project", "/bin/sh", "-c", "echo; read _"]
    with subprocess.Popen(command, cwd=code, env=job.venv.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as uv:
        uv.stdout.readline()
        assert (len(node.cache.prune(0, NEVER)), downloads(node)) == (1, ["one"])
    node.cache.prune(0, NEVER)
    assert downloads(node) == []


def test_users_own_uv_cache_is_left_alone(node, start):
    node.settings["UV_CACHE_DIR"] = str(node.folder / "mine")
    end(start("one"))
    before = contents(node.folder / "mine")
    assert (len(node.cache.prune(0, 0)), downloads(node)) == (1, ["one"])
    assert contents(node.folder / "mine") == before


def test_build_under_way_is_spared_and_what_a_killed_or_failed_one_leaves_is_collected(node, code, index):
    node.settings["UV_CACHE_DIR"] = str(node.folder / "uv-cache")
    gate = Gate(index)
    builder = node.start(write(code, {"requirements.txt": "slow"}))
    try:
        until(gate.entries)
        node.cache.prune(0, 0)
        assert any(node.folder.glob("venvs/shared/*/*/venv"))
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
        builder.communicate()
    sdist(index, "broken", build="raise SystemExit('no nvcc')")
    with pytest.raises(BuildError, match="no nvcc"):
        node.job(write(code, {"requirements.txt": "broken"}))
    assert len(os.listdir(node.folder / "venvs/shared")) == 2
    node.cache.prune(ROOMY, NEVER)
    assert os.listdir(node.folder / "venvs/shared") == []


@pytest.mark.parametrize("files", [2, 4], ids=["in the venv", "in uv's cache"])
def test_eviction_killed_halfway_leaves_nothing_half_there_and_the_next_finishes_it(node, start, files):
    end(start("one"))
    killed = subprocess.run([sys.executable, "-c", KILLED_PRUNE, node.folder, str(files)])
    assert (killed.returncode, node.cache.list()) == (-signal.SIGKILL, [])
    job = start("one")
    assert len(list(Path(job.value("one.__file__")).parent.glob("*.dat"))) == 2
    end(job)
    node.cache.prune(0, NEVER)
    assert list(node.folder.rglob("*.dat")) == []


def test_evictions_between_the_steps_of_a_jobs_start_take_nothing_from_it(node, code, tmp_path):
    spec = discover(project(code, "demo", ["alpha"], backend="uv_build"), []).spec
    evicted = []
    folders = node.folder / "venvs", node.folder / "uv-cache"
    cache = VenvCache(*folders, node.settings, progress=lambda step: evicted.append(node.cache.prune(0, 0)))
    job = Job(cache.provide(spec, code, None, {}, tmp_path / "thin"), code, ())
    assert evicted
    assert not any(evicted)
    assert job.importable("alpha", "demo") == ["alpha", "demo"]


def test_leased_venv_is_in_use_until_its_pythons_have_come_and_gone(node, start):
    job = start("one")
    lease.grant(job.venv.python.parents[1])
    assert node.cache.prune(0, 0) == []
    command = [job.venv.python, "-u", "-c", "print(); open(0).read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        assert node.cache.prune(0, 0) == []
    assert keys(node.cache.prune(0, 0)) == [job.venv.key]


def test_jobs_of_a_release_that_made_no_claims_keep_their_venvs_and_caches(node, start, settings):
    preparing, of_another_agent = start("one"), start("two")
    shutil.rmtree(node.folder / "venvs/claims")
    (settings.records / "a1").mkdir(parents=True)
    settings.workspace("a1").root.mkdir(parents=True)
    preparing.code.parent.rename(settings.workspace("a1").scratch)
    cache = write(node.folder / "jobs/of-an-interpreter", {"kernel": ""})
    env = {**of_another_agent.venv.env, "NODEAGENT_CACHE_DIR": str(cache)}
    with subprocess.Popen(["/bin/cat"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as running:
        running.stdin.write(b"\n")
        running.stdout.readline()
        assert (sweep(settings, everything_idle=True), cache.exists()) == ([], True)
    assert (keys(sweep(settings, everything_idle=True)), cache.exists()) == ([of_another_agent.venv.key], False)


def test_job_caches_share_the_budget_and_stay_while_their_job_runs_in_any_venv(node, code, start, settings):
    running = [node.job(code), node.job(code, interpreter=sys.executable)]
    kept = [job_cache(node, job) for job in running]
    big = job_cache(node, end(node.job(code, interpreter="/bin/sh")), size=3 * MB)
    end(start("one"))
    assert (sweep(settings), big.exists()) == ([], True)
    assert (sweep(replace(settings, cache_budget=3 * MB)), big.exists()) == ([], False)
    end(running[0])
    assert len(sweep(settings, everything_idle=True)) == 1
    assert [cache.exists() for cache in kept] == [False, True]


def test_finished_attempts_files_go_after_their_time_and_outputs_never(settings, tmp_path):
    outputs = write(tmp_path / "outputs", {"model.pt": "weights"})
    names = running, killed, recent, old = [os.urandom(8).hex() for _ in range(4)]
    for name, days in zip(names, (9, 9, 6, 8), strict=True):
        root = write(settings.workspace(name).root, {"logs/0.log": "", "code/frozen/file": ""})
        (root / "code/out").symlink_to(outputs)
        (root / "code/frozen").chmod(0o500)
        if name in (running, killed):
            write(root, {"scratch/venv/file": ""})
        os.utime(root, (0, time.time() - days * DAY))
    (settings.records / running).mkdir(parents=True)
    write(ray_temp_dir(killed), {"session/socket": ""})

    with ThreadPoolExecutor() as pool:
        list(pool.map(sweep, [settings] * 2, [False, True]))

    left = {root.name: sorted(os.listdir(root)) for root in settings.workspace(old).root.parent.iterdir()}
    assert left == {running: ["code", "logs", "scratch"], killed: ["code", "logs"], recent: ["code", "logs"]}
    assert not ray_temp_dir(killed).exists()
    assert (outputs / "model.pt").read_text() == "weights"


def test_build_is_on_the_disk_before_it_is_marked_ready(node, start, monkeypatch):
    synced, fsync = set(), os.fsync

    def note(descriptor):
        if not node.cache.list():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    start("one")
    files = [path for path in node.folder.glob("venvs/shared/*/*/**/*") if not path.is_symlink()]
    assert files
    assert [path for path in files if path.stat().st_ino not in synced] == []
