"""A supervisor that is killed, that never began, or that cannot kill: the attempt ends, and says why."""

import json
import os
import socket
from pathlib import Path

import psutil
import pytest

from tests.faults.looking import nursery_of, records
from tests.support.shell import alive, kill, wait_for
from tests.support.waiting import until

FREEZER = Path("/sys/fs/cgroup/freezer")

LISTENER = """
import os, socket, subprocess, time
server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
child = subprocess.Popen(["sleep", "inf"], pass_fds=[server.fileno()], start_new_session=True)
print(child.pid, os.environ["MASTER_PORT"])
time.sleep(999)
"""


def supervisors_of(worker_pid):
    inner = psutil.Process(worker_pid).parent()
    return {"inner": [inner], "outer": [inner.parent()], "both": [inner.parent(), inner]}


def kill_at_once(processes):
    for process in processes:
        process.suspend()  # Or one would see the other die.
    kill(*(process.pid for process in processes))


@pytest.mark.parametrize("which", ["inner", "outer", "both"])
def test_killed_supervisor_fails_its_attempt_and_leaks_no_process_port_or_lock(fleet, which):
    job = fleet.running("--gpus", 4, "python", "-c", LISTENER)
    child, port = map(int, fleet.wait_for_output(job, "\n").split())
    supervisors = supervisors_of(job.workers[0].pid)
    kill_at_once(supervisors[which])
    with fleet.client() as client:
        assert client.wait(job).failure.code == "supervisor_killed"
        assert not any(map(alive, [child, job.workers[0].pid]))
        socket.create_server(("127.0.0.1", port)).close()
        until(lambda: not any(alive(each.pid) for each in supervisors["both"]))
        assert client.wait(client.submit(["true"], nodes=2, cwd=fleet.cwd)).state == "succeeded"


def test_supervisor_killed_while_it_prepares_leaves_nothing_running(fleet):
    fleet.write({"setup.sh": "echo $$; sleep inf"})
    job = fleet.submit("--setup", "setup.sh", "true")
    with fleet.client() as client:
        script = psutil.Process(int(until(lambda: b"".join(chunk.data for chunk in client.logs(job)))))
        preparer, inner, outer = script.parents()[:3]
        kill_at_once([outer, inner])
        assert client.wait(job).failure.code == "supervisor_killed"
    assert not alive(script.pid)
    assert not alive(preparer.pid)


def test_reboot_is_named_as_the_reason_and_loses_no_failure_that_came_before_it(shell, tmp_path):
    agent = shell.up("--simulate", "1x4")["sim-0"]
    healthy = shell.running("sleep", "inf")
    program = (
        f"import signal\nsignal.signal(signal.SIGTERM, lambda *_: open('{tmp_path}/stopping', 'w'))\nprint('up')\n"
    )
    program += f"{wait_for(tmp_path / 'fail')}exit(7) if os.environ['RANK'] == '1' else time.sleep(999)"
    failing = shell.running("--workers", 2, "python", "-c", program)
    shell.wait_for_output(failing, "up", 2)
    kill(agent)
    (tmp_path / "fail").touch()
    until((tmp_path / "stopping").exists)

    for job in (healthy, failing):
        kill_at_once([*supervisors_of(job.workers[0].pid)["both"], psutil.Process(job.workers[0].pid)])
    for record in records(shell):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"boot_id": "the boot before"}))
    shell.up()
    assert "the host rebooted" in shell("wait", healthy.id, code=1).stderr
    assert "rank 1 exited with code 7" in shell("wait", failing.id, code=7).stderr


def test_job_runs_once_though_its_agent_died_while_handing_it_to_a_supervisor(shell, tmp_path):
    agent = psutil.Process(shell.up("--simulate", "1x1")["sim-0"])
    nursery = nursery_of(agent)
    nursery.suspend()
    more_than_a_pipe_holds = "PADDING=" + "x" * 100_000
    job = shell.submit("--env", more_than_a_pipe_holds, "--shell", f"echo ran >> {tmp_path}/runs")
    until(lambda: records(shell))
    kill(agent.pid)
    nursery.resume()
    shell.up()
    shell("wait", job)
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.fixture
def freezer():
    """A cgroup of the first version. While it is frozen its processes outlive SIGKILL, as one in a driver does."""
    if not os.access(FREEZER / "tasks", os.W_OK):
        pytest.skip("needs to write to the freezer of cgroup v1")
    own = next(line for line in Path("/proc/self/cgroup").read_text().split() if ":freezer:" in line)
    (group := FREEZER / own.rpartition(":/")[2] / f"nodeagent-test-{os.urandom(4).hex()}").mkdir()
    yield group
    (group / "freezer.state").write_text("THAWED")
    kill(*map(int, (group / "cgroup.procs").read_text().split()))
    until(lambda: not (group / "tasks").read_text())
    group.rmdir()


def test_process_that_outlives_sigkill_ends_its_attempt_and_quarantines_its_gpu(shell, freezer):
    shell.configure('[agent]\nkill_timeout = "1s"\n')
    shell.up("--simulate", "1x3")
    jobs = [shell.running("--grace", "0s", "--shell", "sleep inf & echo $!; wait") for _ in range(3)]
    children = [int(shell.wait_for_output(job, "\n")) for job in jobs]
    stuck = [job.workers[0].pid for job in jobs]
    cancelled, without_inner, without_both = map(supervisors_of, stuck)
    for pid in stuck:
        (freezer / "cgroup.procs").write_text(str(pid))
    (freezer / "freezer.state").write_text("FROZEN")
    until(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n")

    kill_at_once(without_inner["inner"])
    kill_at_once(without_both["both"])
    with shell.client() as client:
        client.cancel(jobs[0])
        assert [client.wait(job).state for job in jobs] == ["cancelled", "failed", "failed"]
        for job, pid in zip(jobs, stuck, strict=True):
            gpu = client.gpus()[job.workers[0].gpus[0]]
            assert gpu.state == "quarantined"
            assert f"bash (pid {pid}) outlived SIGKILL by 1.0s" in gpu.reason
    assert not any(map(alive, children))

    holders = [each.pid for each in cancelled["both"] + without_inner["outer"]]
    assert all(map(alive, holders + stuck))
    (freezer / "freezer.state").write_text("THAWED")
    until(lambda: not any(map(alive, holders + stuck)))
