"""Whatever stops a job, or warns it, the signal reaches the trainer and it gets the whole of its grace."""

import importlib.util
import re

import pytest

from tests.support.shell import alive, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.slow

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TRAINER = """
import os, signal, sys, time

def save(*_):
    time.sleep(float(sys.argv[1]))
    print("saved")
    sys.exit()

signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned at %f\\n" % time.time()))
print("ready", os.getpid(), os.environ.get("NODEAGENT_DEADLINE"))
while True:
    time.sleep(0.05)
"""

# The real one, in which 30 seconds of waiting for a rank take one.
HASTY_TORCHRUN = """
import subprocess
from torch.distributed.run import main

wait = subprocess.Popen.wait
subprocess.Popen.wait = lambda self, timeout=None: wait(self, timeout and timeout / 30)
main()
"""


def test_checkpoint_completes_on_cancel_time_limit_drain_and_peer_failure_with_the_gpus_held(shell, tmp_path):
    shell.up("--simulate", "2x4")
    shell.write({"train.py": TRAINER, "peer.py": wait_for(tmp_path / "fail") + "exit(42)"})
    train, grace = "python train.py 3", ("--grace", "5s", "--shell")
    drained = shell.running("--gpus", 4, *grace, train)
    cancelled = shell.submit(*grace, f"{train} | tee copy.log; echo never")
    bereaved = shell.submit("--workers", 2, *grace, f"[ $RANK = 0 ] || exec python peer.py; {train}")
    timed = shell.submit("--time", "3s", *grace, train)
    jobs = [drained.id, cancelled, bereaved, timed]
    trainers = {job: int(re.search(r"ready (\d+)", shell.wait_for_output(job, "\n"))[1]) for job in jobs}

    (tmp_path / "fail").touch()
    shell("cancel", cancelled)
    shell("drain", drained.workers[0].node, "--deadline", "0s")
    with shell.client() as client:

        def all_exited():
            holders = {gpu.job for gpu in client.gpus()}
            saving = {job for job, pid in trainers.items() if alive(pid)}
            assert saving <= holders
            return not saving

        until(all_exited)
        ends = [client.wait(job) for job in jobs[1:]]
        assert [end.exit_code for end in ends] == [143, 42, 124]
        assert ends[-1].failure.message == "the time limit of 3.0s ran out"
        for job in jobs:
            assert b"".join(chunk.data for chunk in client.logs(job, rank=0)).endswith(b"\nsaved\n")


def test_warning_comes_ahead_of_the_time_limit_and_again_when_update_moves_that(fleet):
    fleet.write({"train.py": TRAINER})
    command = "trap 'echo cleaned up' EXIT; timeout 1h python train.py 0 | cat; echo never"
    with fleet.client() as client:
        job = fleet.submit("--time", "5s", "--signal", "USR1@3s", "--shell", command)
        fleet.wait_for_output(job, "warned")
        fleet("update", job, "--time", "6s")
        end = client.wait(job)
    assert (end.exit_code, end.failure.message) == (124, "the time limit of 6.0s ran out")
    output = fleet("logs", job).stdout
    deadline = int(output.split()[2])  # Rounded down.
    first, second = map(float, re.findall(r"warned at (.*)", output.partition("cleaned up")[0]))
    assert deadline - 3 <= first < deadline - 1
    assert deadline - 2 <= second < deadline + 1 <= end.ended_at


def test_update_to_a_limit_that_has_passed_stops_the_job(fleet):
    job = fleet.running("sleep", "inf")
    fleet("update", job.id, "--time", "1s")
    assert "the time limit of 1.0s ran out" in fleet("wait", job.id, code=124).stderr


@needs_torch
def test_torchrun_survives_the_warning_and_does_not_cut_a_long_grace_short(fleet):
    fleet.write({"train.py": TRAINER, "hasty.py": HASTY_TORCHRUN})
    flags = ["--gpus", 2, "--grace", "5m", "--time", "1h", "--signal", "USR1@30m", "--shell"]
    job = fleet.submit(*flags, "python hasty.py train.py 2; echo never")
    fleet.wait_for_output(job, "ready", 2)
    fleet("update", job, "--time", "20m")
    fleet.wait_for_output(job, "warned", 2)
    fleet("cancel", "--wait", job)
    output = fleet("logs", job).stdout
    assert (output.count("warned"), output.count("saved")) == (2, 2)
    assert "Received 15 death signal" in output


@needs_torch
def test_data_loader_outlives_both_signals_that_its_trainer_handles(fleet):
    program = """
import itertools, signal, torch
heard = []
batches = iter(torch.utils.data.DataLoader(range(9), sampler=itertools.repeat(7), num_workers=1))
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, _: heard.append(number))
for count in range(3):
    while len(heard) < count:
        next(batches)
    print(count, sum(int(next(batches)) for _ in range(10)))
"""
    job = fleet.submit("--time", "1h", "--signal", "USR1@30m", "python", "-c", program)
    fleet.wait_for_output(job, "0 70")
    fleet("update", job, "--time", "20m")
    fleet.wait_for_output(job, "1 70")
    fleet("cancel", "--wait", job)
    assert fleet("logs", job).stdout.endswith("2 70\n")
