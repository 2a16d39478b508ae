"""However an attempt ends, all of its processes go, and nobody else's."""

import signal
import subprocess

import psutil
import pytest

from tests.support.shell import alive, finish, kill, wait_for
from tests.support.waiting import until

# Leaves a process that has detached in every way: new session, orphaned, deaf to SIGTERM and, with -i, no environment.
DETACH = """
import os, signal, subprocess, sys, time
script = "trap '' TERM; sleep inf >/dev/null 2>&1 & echo $!"
print("detached", int(subprocess.check_output(["env", *sys.argv[1:], "setsid", "sh", "-c", script])))
"""


def detached_pid(shell, job):
    return int(shell.wait_for_output(job, "\n").split()[1])


@pytest.fixture
def bystander():
    process = subprocess.Popen(["sleep", "inf"])
    yield process
    assert process.poll() is None
    process.kill()
    process.wait()


@pytest.mark.parametrize("ending", ["exit", "cancel", "inner supervisor killed", "outer supervisor killed"])
def test_detached_process_ends_with_its_attempt(fleet, tmp_path, bystander, ending):
    neighbour = fleet.running("sleep", "inf")
    job = fleet.running("python", "-c", DETACH + wait_for(tmp_path / "go"), "-i")
    detached, supervisor = detached_pid(fleet, job), psutil.Process(job.workers[0].pid).parent()
    assert alive(detached)
    if ending == "exit":
        (tmp_path / "go").touch()
    elif ending == "cancel":
        fleet("cancel", job.id)
    else:
        kill(supervisor.pid if ending.startswith("inner") else supervisor.ppid())
    stderr = fleet("wait", job.id, code={"exit": 0, "cancel": 143}.get(ending, 1)).stderr
    assert ("supervisor was killed" in stderr) == ending.endswith("killed")
    assert not alive(detached)
    assert not alive(job.workers[0].pid)
    assert alive(neighbour.workers[0].pid)


def test_agent_ends_what_is_left_when_both_supervisor_processes_are_killed(fleet, bystander):
    job = fleet.running("python", "-c", DETACH + "time.sleep(999)")
    detached, inner = detached_pid(fleet, job), psutil.Process(job.workers[0].pid).parent()
    outer = inner.parent()
    for process in (outer, inner):
        process.suspend()
    kill(outer.pid, inner.pid)
    assert "supervisor was killed" in fleet("wait", job.id, code=1).stderr
    assert not alive(detached)
    assert not alive(job.workers[0].pid)


def test_failed_rank_stops_the_gang_and_the_output_ends_with_it(fleet, tmp_path):
    program = f"""
import os, signal, sys, time
rank = int(os.environ["RANK"])
signal.signal(signal.SIGTERM, (lambda *_: sys.exit("connection reset")) if rank < 2 else signal.SIG_IGN)
open("{tmp_path}/ready" + str(rank), "w").close()
while rank != 3 or len([name for name in os.listdir("{tmp_path}") if "ready" in name]) < 4: time.sleep(0.02)
print("step 1\\nthe real error")
sys.exit(42)
"""
    flags = ["--name", "gang", "--nodes", 2, "--gpus-per-node", 2, "--grace", "1s"]
    stderr = fleet("run", *flags, "python", "-c", program, code=42).stderr
    assert stderr.endswith("on sim-1, GPUs 0,1: rank 3 exited with code 42\n  | step 1\n  | the real error\n")
    status = fleet.json("status", "gang")
    assert [status["failure"][field] for field in ("rank", "node", "exit_code")] == [3, "sim-1", 42]
    assert [worker["exit_code"] for worker in status["workers"]] == [1, 1, 137, 42]
    assert "rank 3 exited with code 42" in fleet("status", "gang").stdout.splitlines()[1]


def test_rank_killed_by_a_signal_gives_128_plus_its_number(fleet):
    assert "rank 0 was killed by SIGSEGV" in fleet("run", "sh", "-c", "kill -SEGV $$", code=139).stderr


def test_command_that_does_not_exist_fails_as_in_a_shell(fleet):
    assert "rank 0 cannot run pyhton: no such command" in fleet("run", "pyhton", code=127).stderr


def test_rank_that_finishes_early_does_not_stop_the_others(fleet, tmp_path):
    program = f"import os\nif os.environ['RANK'] == '0': exit()\n{wait_for(tmp_path / 'go')}"
    job = fleet.running("--nodes", 2, "--gpus-per-node", 1, "python", "-c", program)
    until(lambda: fleet.json("status", job.id)["workers"][0]["exit_code"] == 0)
    assert fleet.json("status", job.id)["state"] == "running"
    (tmp_path / "go").touch()
    fleet("wait", job.id)


def test_cancelled_trainer_under_a_shell_keeps_its_gpu_until_its_checkpoint_is_written(fleet, tmp_path):
    fleet.write(
        {
            "train.py": "import signal, sys\n"
            "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\nprint('ready')\n"
            f"signal.sigwait([signal.SIGTERM])\nprint('saving')\n{wait_for(tmp_path / 'go')}print('saved')\n"
        }
    )
    job = fleet.running("--shell", "timeout 1h python train.py; echo never")
    fleet.wait_for_output(job, "ready")
    fleet("cancel", job.id)
    fleet.wait_for_output(job, "saving")
    assert [gpu["job"] for gpu in fleet.json("gpus") if gpu["job"]] == [job.id]
    (tmp_path / "go").touch()
    fleet("wait", job.id, code=143)
    assert fleet("logs", job.id).stdout == "ready\nsaving\nsaved\n"


def test_ctrl_c_cancels_the_job(fleet):
    run = fleet.start("run", "--name", "interrupted", "sh", "-c", "echo up; sleep inf")
    assert run.stdout.readline() == "up\n"
    run.send_signal(signal.SIGINT)
    finish(run, code=130)
    assert fleet.json("status", "interrupted")["state"] == "cancelled"


def test_ctrl_c_cancels_the_job_even_though_it_killed_the_reader_of_our_output(fleet):
    command = ["run", "--name", "teed", "sh", "-c", "echo up; sleep inf"]
    run = fleet.start(*command, stderr=subprocess.STDOUT)
    next(line for line in run.stdout if line == "up\n")
    run.stdout.close()
    run.send_signal(signal.SIGINT)
    run.wait()
    fleet("wait", "teed", code=143)


def test_closed_terminal_only_detaches(fleet, tmp_path):
    run = fleet.start("run", "--name", "detached", "python", "-c", f"print('up')\n{wait_for(tmp_path / 'go')}")
    assert run.stdout.readline() == "up\n"
    run.send_signal(signal.SIGHUP)
    run.wait()
    (tmp_path / "go").touch()
    fleet("wait", "detached")


def test_jobs_wait_their_turn_and_say_why(fleet):
    first = fleet.running("--gpus", 4, "sleep", "inf")
    large, small = fleet.submit("--nodes", 2, "true"), fleet.submit("sh", "-c", "exit 3")
    assert [(job["id"], job["state"], job["reason_code"], job["attempt"]) for job in fleet.json("jobs")] == [
        (first.id, "running", "running", 1),
        (large, "queued", "no_gpus", None),
        (small, "queued", "reserved", None),
    ]
    fleet("cancel", "--wait", first.id)
    fleet("wait", large, small, code=3)
    assert fleet.json("status", large)["ended_at"] <= fleet.json("status", small)["started_at"]


def test_mistyped_name_cancels_none_of_the_jobs(fleet):
    job = fleet.running("sleep", "inf")
    assert "there is no job 'typo'" in fleet("cancel", job.id, "typo", code=2).stderr
    assert fleet.json("status", job.id)["state"] == "running"
