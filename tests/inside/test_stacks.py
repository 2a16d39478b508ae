"""`stacks`."""

import os
import signal
import sys

import pytest

from nodeagent.agent.supervisor import stack_hook
from tests.support.waiting import until

TRAIN = """
import os, sys, threading, time

def all_reduce():
    print("ready"); time.sleep(600)

def load_batch():
    print("ready"); time.sleep(600)

def step(rank):
    (load_batch if rank == 5 else all_reduce)()

if (rank := int(os.environ["RANK"])) == 0:
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # As a progress bar has.
step(rank)
"""
ACTORS = """
import os, ray, time
from nodeagent import VirtualCluster, WorkerBuilder, WorkerGroup

def all_reduce():
    print("ready"); time.sleep(600)

def load_batch():
    print("ready"); time.sleep(600)

@ray.remote(num_cpus=0)
class Server:
    async def serve(self):
        all_reduce()

class Trainer:
    def step(self):
        (load_batch if os.environ["RANK"] == "1" else all_reduce)()

if __name__ == "__main__":
    ray.init()
    serving = (server := Server.remote()).serve.remote()
    group = WorkerGroup(VirtualCluster([3]), WorkerBuilder("driver.Trainer"), name_prefix="policy")
    group.get_all_worker_results(group.run_all_workers_single_data("step"))
"""


def innermost(group):
    return [thread["frames"][0]["function"] for thread in group["threads"]]


def test_one_of_eight_ranks_stuck_in_another_function_is_named_first(fleet):
    fleet.write({"train.py": TRAIN})
    job = fleet.running("--nodes", 2, "--gpus-per-node", 4, "--shell", "--", "python train.py; true")
    fleet.wait_for_output(job.id, "ready", 8)
    odd, usual = fleet.json("stacks", job.id)
    assert (odd["ranks"], odd["odd"], innermost(odd)) == ([5], True, ["load_batch"])
    assert (usual["ranks"], usual["odd"], innermost(usual)) == ([0, 1, 2, 3, 4, 6, 7], False, ["all_reduce"])
    assert len(usual["processes"][0]["threads"]) == 2

    lines = fleet("stacks", job.id).stdout.splitlines()
    assert lines[0] == f"rank 5 on sim-1 (pid {odd['processes'][0]['pid']}): the odd one out"
    assert lines[1].split() == ["load_batch", "train.py:8"]
    assert "ranks 0-4, 6-7 on sim-0, sim-1" in lines
    assert fleet.json("status", job.id)["state"] == "running"


def test_ranks_with_no_stack_to_give_say_why(fleet):
    fleet.write({"train.py": TRAIN})
    script = "case $RANK in 2) exit;; 3) exec sleep 600;; *) exec python train.py;; esac"
    job = fleet.running("--workers", 5, "--interpreter", sys.executable, "--grace", 0, "--shell", "--", script)
    fleet.wait_for_output(job.id, "ready", 3)
    os.kill(job.workers[1].pid, signal.SIGSTOP)
    with fleet.client() as client:
        until(lambda: client.status(job).workers[2].exit_code == 0)
        found = {group.ranks: group.problem for group in client.stacks(job)}
    assert list(found) == [(1,), (2,), (3,), (0, 4)]
    assert "suspended" in found[1,]
    assert (found[2,], found[0, 4]) == ("it exited with code 0", None)
    assert "no Python" in found[3,]


def test_request_that_arrives_as_a_rank_exits_does_not_fail_the_job(fleet):
    late = f"import ctypes; c = ctypes.CDLL(None); c['__cxa_atexit'](c['raise'], {stack_hook.SIGNAL}, None)"
    assert "succeeded" in fleet("run", "--", "python", "-c", late).stderr


def test_stall_gets_the_hook_past_a_sitecustomize_of_the_jobs_own_which_still_runs(fleet):
    site = fleet.write({"train.py": TRAIN, "site/sitecustomize.py": "print('customized')"}) / "site"
    job = fleet.running("--stall", "1h", "--env", f"PYTHONPATH={site}", "--", sys.executable, "train.py")
    assert "customized" in fleet.wait_for_output(job.id, "ready")
    assert [innermost(group) for group in fleet.json("stacks", job.id)] == [["all_reduce"]]


def test_ranks_under_a_launcher_are_compared_and_neither_it_nor_a_helper_is_the_odd_one(fleet):
    launcher = """
import os, subprocess, sys
helper = "import os, time\\nif os.environ['RANK'] == '4' and not os.fork(): print('ready'); time.sleep(600)\\n"
ranks = [subprocess.Popen([sys.executable, "-c", helper + "import train"], env=os.environ | {"RANK": r}) for r in "045"]
ranks[0].wait()
"""
    fleet.write({"train.py": TRAIN, "launch.py": launcher})
    job = fleet.running("--", "python", "launch.py")
    fleet.wait_for_output(job.id, "ready", 4)
    headings = [line.partition(" on ")[0] for line in fleet("stacks", job.id).stdout.splitlines() if " on sim" in line]
    assert headings == ["rank 5", "ranks 0, 4", "1 child of rank 4", "1 launcher"]


@pytest.mark.slow
def test_ray_job_shows_its_odd_actor_and_lets_a_command_into_any_bundle(fleet, minimal_ray):
    fleet.write({"driver.py": ACTORS})
    flags = ["--ray", "--workers", 3, "--interpreter", minimal_ray, "--grace", 0, "--env", "RAY_DEDUP_LOGS=0"]
    job = fleet.running(*flags, "--", "python", "driver.py")
    fleet.wait_for_output(job.id, "ready", 4)
    groups = fleet.json("stacks", job.id)
    seen = {(group["processes"][0]["actor"], *group["ranks"]): innermost(group) for group in groups}
    assert (seen["policy", 1], seen["policy", 0, 2]) == (["load_batch"], ["all_reduce"])
    assert seen["Server",] == ["all_reduce"]
    assert [group["odd"] for group in groups].count(True) == 1
    text = fleet("stacks", job.id).stdout
    assert text.startswith("rank 1 of policy on sim-")
    assert "\n1 Server actor on sim-" in text
    assert "\nthe driver on sim-" in text

    with fleet.client() as client:
        asked = ["printenv", "CUDA_VISIBLE_DEVICES"]
        drivers, *bundles = (client.exec(job, asked, rank=rank).stdout.strip() for rank in (None, 0, 1, 2))
        assert drivers == b",".join(bundles)
        with client.open_socket(job, 6379) as head:
            assert head.recv(9)[3] == 4  # gRPC opens with HTTP/2's SETTINGS.
