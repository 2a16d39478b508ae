"""Daemons that are stopped or killed, and a coordinator that comes back with another database."""

import shutil
import signal
import sqlite3
import stat
from pathlib import Path

import psutil

from tests.faults.looking import gpu_states, nursery_of, once, output, records
from tests.support.shell import alive, finish, kill, wait_for
from tests.support.waiting import until


def replace_database(shell, daemons, backup=None):
    kill(daemons["coordinator"])
    state = shell.home / "state/local/coordinator"
    for file in state.glob("fleet.db*"):
        file.unlink()
    if backup:
        shutil.copy(backup, state / "fleet.db")
    return shell.up()


def test_killed_coordinator_keeps_pids_queue_order_and_an_exit_code_from_the_outage(shell, tmp_path):
    coordinator = shell.up("--simulate", "1x2")["coordinator"]
    running = shell.running("sleep", "inf")
    exiting = shell.running("python", "-c", f"{wait_for(tmp_path / 'go')}raise SystemExit(7)")
    queued = [shell.submit("sh", "-c", f"echo {n} >> {tmp_path}/order") for n in range(3)]
    waiter = shell.start("wait", exiting.id)
    kill(coordinator)
    (tmp_path / "go").touch()
    until(lambda: not alive(exiting.workers[0].pid))
    shell.up()
    finish(waiter, code=7)
    shell("wait", *queued)
    assert (tmp_path / "order").read_text() == "0\n1\n2\n"
    with shell.client() as client:
        assert client.status(running) == running
    assert alive(running.workers[0].pid)


def test_ten_thousand_lines_arrive_once_each_across_restarts_of_the_coordinator_and_then_the_agent(shell, tmp_path):
    daemons = shell.up("--simulate", "1x1")
    program = f"""
import os, time
for n in range(10_000):
    print(n)
    while n in (4999, 9998) and not os.path.exists(f"{tmp_path}/{{n}}"): time.sleep(0.02)
    time.sleep(0.0002)
"""
    job = shell.submit("python", "-c", program)
    follower, lines = shell.start("logs", "-f", job), []
    for daemon, after, gate in (("coordinator", 1000, 4999), ("sim-0", 6000, 9998)):
        lines += [follower.stdout.readline() for _ in range(after - len(lines))]
        kill(daemons[daemon])
        (tmp_path / str(gate)).touch()
        shell.up()
    expected = [f"{n}\n" for n in range(10_000)]
    assert (lines + follower.stdout.readlines(), follower.wait()) == (expected, 0)
    assert shell("logs", job).stdout == "".join(expected)


def test_agent_stopped_while_it_starts_a_reader_and_a_supervisor_costs_no_line_and_no_job(shell, tmp_path):
    agent = psutil.Process(shell.up("--simulate", "1x2")["sim-0"])
    followed = shell.running("python", "-c", f"print('before')\n{wait_for(tmp_path / 'go')}print('after')")

    def pipes():
        return sum(descriptor.is_fifo() for descriptor in Path(f"/proc/{agent.pid}/fd").iterdir())

    nursery_of(agent).suspend()
    idle, follower = pipes(), shell.start("logs", "-f", followed.id)
    until(lambda: pipes() > idle)
    starting = shell.submit("--shell", f"echo ran >> {tmp_path}/runs")
    until(lambda: len(records(shell)) == 2)
    kill(agent.pid, how=signal.SIGTERM)

    shell.up()
    (tmp_path / "go").touch()
    assert finish(follower).stdout == "before\nafter\n"
    shell("wait", starting)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_restored_coordinator_adopts_the_jobs_it_knows_leaves_the_others_and_runs_none_twice(shell, tmp_path):
    daemons = shell.up("--simulate", "1x2")
    known = shell.running("sleep", "inf")
    over_since = shell.running("--retries", 1, "python", "-c", wait_for(tmp_path / "go"))
    run_since = shell.submit("sh", "-c", f"echo ran >> {tmp_path}/runs")
    backup = shell.cwd / shell("backup").stdout.strip()
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    (tmp_path / "go").touch()
    shell("wait", run_since)
    unknown = shell.running("python", "-c", wait_for(tmp_path / "end"))

    replace_database(shell, daemons, backup)
    with shell.client() as client:
        assert client.status(known) == known
        for job in (over_since, run_since):
            once(client, job, lambda status: status.reason_code == "held")
        assert (client.gpus()[1].state, unknown.id in client.gpus()[1].reason) == ("foreign", True)
        assert alive(unknown.workers[0].pid)
        (tmp_path / "end").touch()
        until(lambda: gpu_states(client, "sim-0") == ["allocated", "free"])
        assert (tmp_path / "runs").read_text() == "ran\n"
        shell("update", run_since, "--release")
        assert client.wait(run_since).state == "succeeded"


def test_coordinator_with_an_empty_database_leaves_jobs_running_until_an_admin_says_otherwise(shell):
    daemons = shell.up("--simulate", "1x2")
    job = shell.running("sleep", "inf")
    replace_database(shell, daemons)
    with shell.client() as client:
        new = client.wait(client.submit(["echo", "new"], cwd=shell.cwd))
        assert (new.workers[0].gpus, output(client, new)) == ((1,), "new\n")
        assert alive(job.workers[0].pid)
        client.drain("sim-0:0", deadline=0)
        until(lambda: not alive(job.workers[0].pid))


def test_backups_old_deadlines_stop_nothing_and_a_job_that_started_since_is_not_run_beside_itself(shell, tmp_path):
    daemons = shell.up("--simulate", "2x1")
    with shell.client() as client:
        client.drain("sim-1", deadline=0)
        extended = shell.running("--time", "1h", "sleep", "inf")
        later = client.submit(["sleep", "inf"], cwd=shell.cwd)
        backup = client.backup(tmp_path / "fleet.db")
        client.resume("sim-1")
        later = once(client, later, lambda status: status.state == "running")
        with sqlite3.connect(backup) as copy:  # As if the limit had been raised to 1h since.
            edit = "UPDATE jobs SET job = replace(job, '\"time_limit\":3600.0', '\"time_limit\":0.1') WHERE id = ?"
            copy.execute(edit, (extended.id,))
        copy.close()

        replace_database(shell, daemons, backup)
        assert client.status(extended).time_limit == 0.1
        assert "is running on sim-1" in shell("update", later.id, "--release", code=2).stderr
        assert (client.status(extended).state, alive(later.workers[0].pid)) == ("running", True)
        client.cancel(later)
        until(lambda: not alive(later.workers[0].pid))
        assert alive(extended.workers[0].pid)
