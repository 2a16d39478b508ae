"""Disks that fill up, and what is cleared away so that they do not."""

import os
import sqlite3
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from nodeagent import NotFoundError, RefusedError
from tests.faults.looking import becomes, once, output
from tests.support.shell import alive, kill, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(shell):
    """Mounts one of 16 MiB, in the tests' own mount namespace."""

    def mount(folder):
        folder.mkdir(parents=True)
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", folder]).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        mounted.append(folder)
        return folder

    mounted = []
    yield mount
    shell("local", "down")
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(4096))
    try:
        yield
    finally:
        (disk / "filler").unlink()


def test_full_disk_under_the_coordinator_refuses_submits_stops_no_job_and_corrupts_nothing(shell, small_disk, tmp_path):
    shell.configure('[coordinator]\nmin_free_disk = "1MiB"')
    disk = small_disk(shell.home / "state/local/coordinator")
    coordinator = shell.up("--simulate", "1x2")["coordinator"]
    running = shell.running("--lease", "4s", "sh", "-c", f"while :; do echo >> {tmp_path}/ticks; sleep 0.1; done")
    exiting = shell.running("python", "-c", f"{wait_for(tmp_path / 'go')}raise SystemExit(7)")
    queued = shell.submit("touch", tmp_path / "started")
    with shell.client() as client:

        def refusal():
            with pytest.raises(RefusedError) as caught:
                client.submit(["true"], cwd=shell.cwd)
            return caught.value.message

        with filled(disk):
            assert "the coordinator's disk is full" in refusal()
            (tmp_path / "go").touch()
            until(lambda: "cannot write its database" in refusal())
            with pytest.raises(RefusedError, match="cannot write its database"):
                client.cancel(running)
            ticks = (tmp_path / "ticks").stat().st_size
            until(lambda: (tmp_path / "ticks").stat().st_size > ticks + 50)  # Longer than its lease.
            assert not (tmp_path / "started").exists()
        assert (client.wait(exiting).exit_code, client.wait(queued).state) == (7, "succeeded")
        assert (client.status(running), len(client.jobs(all=True)), alive(coordinator)) == (running, 3, True)
    kill(coordinator)
    assert sqlite3.connect(disk / "fleet.db").execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_node_that_is_low_on_disk_takes_no_new_work_and_keeps_what_it_has(shell, small_disk):
    shell.configure('[agent]\nmin_free_disk = "1MiB"')
    disk = small_disk(shell.home / "state/local/agents/sim-0")
    shell.up("--simulate", "1x2")
    running = shell.running("sleep", "inf")
    with shell.client() as client:
        with filled(disk):
            job = client.submit(["true"], in_place=True, cwd=shell.cwd)
            once(client, job, lambda status: status.reason_code == "nodes_not_ready")
            assert f"less than 1 MiB is free under {disk}" in becomes(client, "sim-0", "degraded").reason
        assert (client.wait(job).attempt, client.status(running)) == (1, running)


def test_finished_jobs_files_go_at_the_stated_time_and_outputs_and_running_jobs_files_stay(shell, tmp_path):
    shell.configure('[agent]\nkeep_files = "2s"')
    shell.up("--simulate", "1x2")
    script = "echo kept > $NODEAGENT_OUTPUT_DIR/model; echo brief > notes; pwd"
    running = shell.running("sh", "-c", f"{script}; exec sleep inf")
    with shell.client() as client:
        job = client.wait(client.submit(["sh", "-c", script], cwd=shell.cwd))
        code = Path(output(client, job).strip())
        assert " kept until " in shell("status", job.id).stdout
        until(lambda: not code.exists())
        assert time.time() >= job.nodes[0].kept_until - 0.1
        assert output(client, job).strip() == str(code)  # From the coordinator's own copy.
        assert Path(job.nodes[0].output_dir, "model").read_text() == "kept\n"
        assert client.copy(job, "model", tmp_path).read_text() == "kept\n"
        with pytest.raises(NotFoundError):
            client.copy(job, "notes", tmp_path)
        assert client.copy(running, "notes", tmp_path).read_text() == "brief\n"


def test_snapshots_over_the_budget_are_evicted_unless_a_job_needs_them(shell):
    shell.configure('[coordinator]\nsnapshot_budget = "1B"')
    coordinator = shell.up("--simulate", "1x1")["coordinator"]
    shell.write({"word": "finished"})
    shell("run", "true")
    shell("drain", "sim-0")
    shell.write({"word": "queued"})
    queued = shell.submit("cat", "word")
    snapshots = shell.home / "state/local/coordinator/snapshots"
    for snapshot in snapshots.iterdir():
        os.utime(snapshot, (0, 0))
    kill(coordinator)
    shell.up()
    until(lambda: len(list(snapshots.iterdir())) == 1)
    shell("resume", "sim-0")
    assert shell("logs", "-f", queued).stdout == "queued"


def test_venv_prune_spares_the_venv_that_a_job_is_using(shell):
    shell.up("--simulate", "1x2")
    shell.write({"busy.txt": "six\n", "idle.txt": "idna\n"})
    running = shell.running("--requirements", "busy.txt", "sleep", "inf")
    shell("run", "--requirements", "idle.txt", "true")
    assert ["idle.txt" in venv["source"] for venv in shell.json("venv", "prune")] == [True]
    assert ["busy.txt" in venv["source"] for venv in shell.json("venv", "list")] == [True]
    assert alive(running.workers[0].pid)
