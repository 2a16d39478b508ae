"""`--stall` stops a job that shows no progress, and says where each of its ranks was."""

import sys
from pathlib import Path

import pytest

STUCK = """
import ctypes, os, subprocess, threading, time

def all_reduce():
    time.sleep(999)

def load_batch():
    ctypes.PyDLL(None).system(b"sleep 999")  # In C, and holding the GIL.

def heartbeat():
    time.sleep(999)

threading.Thread(target=heartbeat, daemon=True).start()
print("step 1")
load_batch() if os.environ["RANK"] == "2" else all_reduce()
"""

# Like torchrun, it gives each child a rank and a session. It outlives them, to tell what they died of.
LAUNCHER = """
import os, signal, subprocess, sys
start = lambda *command, **env: subprocess.Popen(command, env=os.environ | env, start_new_session=True)
children = [start(sys.executable, "stuck.py", RANK=rank, TORCHELASTIC_RUN_ID="0") for rank in "12"]
children += [start("sleep", "inf"), start(sys.executable, "-I", "-S", "-c", "import time; time.sleep(999)")]
signal.signal(signal.SIGTERM, lambda *_: [child.terminate() for child in children])
print("exits", [child.wait() for child in children])
"""


def saved_stacks(shell, job):
    folders = {Path(node["output_dir"], "stacks", "attempt-1") for node in shell.json("status", job)["nodes"]}
    return {file.name: file.read_text() for folder in folders for file in folder.iterdir()}


def test_stalled_gang_is_stopped_with_the_stack_of_every_rank_saved(fleet):
    fleet.write({"stuck.py": STUCK})
    flags = ["--nodes", 2, "--gpus-per-node", 2, "--stall", "2s", "--shell"]
    job = fleet.submit(*flags, "PYTHONPATH=. python stuck.py; echo never")
    with fleet.client() as client:
        assert client.wait(job).failure.code == "stalled"
    stacks = saved_stacks(fleet, job)
    assert sorted(stacks) == [f"rank-{rank}-on-sim-{rank // 2}.txt" for rank in range(4)]
    assert all("in heartbeat" in stack for stack in stacks.values())
    assert [name for name in stacks if "in all_reduce" not in stacks[name]] == ["rank-2-on-sim-1.txt"]
    assert "in load_batch" in stacks["rank-2-on-sim-1.txt"]
    assert stacks["rank-2-on-sim-1.txt"] in fleet("logs", job, "--rank", 2).stdout


def test_ranks_under_a_launcher_have_their_own_stacks_and_other_processes_are_not_harmed(fleet):
    fleet.write({"stuck.py": STUCK, "launch.py": LAUNCHER})
    job = fleet.submit("--stall", "2s", "--grace", "1s", "--interpreter", sys.executable, "python", "launch.py")
    assert "exits [-15, -15, -15, -15]" in fleet.wait_for_output(job, "]\n", 2)
    stacks = {name.partition("-on-")[0]: stack for name, stack in saved_stacks(fleet, job).items()}
    assert "in all_reduce" in stacks["rank-1"]
    assert "in load_batch" in stacks["rank-2"]
    assert "launch.py" in stacks["torchrun"]


def test_job_is_left_alone_without_the_option_or_while_any_node_shows_progress(fleet):
    def first_rank_repeats(command):
        loop = f"while sleep 0.2; do [ $RANK != 0 ] || {command}; done"
        return fleet.submit("--nodes", 2, "--gpus-per-node", 1, "--stall", "1.5s", "--shell", loop)

    spared = [fleet.submit("sleep", "inf"), *map(first_rank_repeats, ["touch $NODEAGENT_PROGRESS_FILE", "echo step"])]
    stalled = first_rank_repeats("true")
    with fleet.client() as client:
        assert client.wait(stalled).failure.code == "stalled"
        assert [client.status(job).state for job in spared] == ["running"] * 3


def test_silent_node_may_finish_a_moment_after_the_one_that_printed(fleet):
    script = "for step in 1 2 3 4; do sleep 0.5; [ $RANK = 1 ] || echo $step; done; [ $RANK = 0 ] || sleep 0.5"
    fleet("run", "--nodes", 2, "--gpus-per-node", 1, "--stall", "1.5s", "--shell", script)


@pytest.mark.slow
def test_stalled_ray_job_saves_its_actors_stacks_and_keeps_them_up_under_the_driver(fleet, minimal_ray):
    program = """
import os, signal, threading, time

def beat():
    while starting:
        os.utime(os.environ["NODEAGENT_PROGRESS_FILE"])
        time.sleep(0.2)

starting = True
threading.Thread(target=beat).start()
import ray  # On a busy host, this alone is a stall.
ray.init()

@ray.remote(num_gpus=1, num_cpus=0, max_concurrency=2)
class Learner:
    def stuck_step(self):
        time.sleep(999)

    def save(self):
        time_left = int(os.environ["NODEAGENT_DEADLINE"]) - time.time()
        return os.path.exists(os.environ["NODEAGENT_PROGRESS_FILE"]), 3000 < time_left < 3600

learners = [Learner.remote() for _ in range(2)]
save = lambda: ray.get([each.save.remote() for each in learners])
save()
steps = [each.stuck_step.remote() for each in learners]
signal.signal(signal.SIGTERM, lambda *_: (print("saved", save()), os._exit(0)))
starting = False
time.sleep(999)
"""
    flags = ["--ray", "--nodes", 2, "--gpus-per-node", 1, "--stall", "4s", "--time", "1h", "--interpreter", minimal_ray]
    job = fleet.submit(*flags, "python", "-c", program)
    with fleet.client() as client:
        assert client.wait(job).failure.code == "stalled"
    assert "saved [(True, True), (True, True)]" in fleet("logs", job).stdout
    stacks = saved_stacks(fleet, job)
    assert "in <module>" in stacks.pop("driver-on-sim-0.txt")
    assert sorted(name.partition("-on-")[2] for name in stacks) == ["sim-0.txt", "sim-1.txt"]
    assert all(name.startswith("actor-Learner") and "in stuck_step" in stack for name, stack in stacks.items())
