"""Backfill, preemption, priorities, fair share and ceilings, with real daemons."""

import pytest

from tests.support.secure import SecureFleet
from tests.support.shell import kill, wait_for
from tests.support.waiting import until

WHOLE_FLEET = ("--nodes", 2, "--procs-per-node", 1)
CHECKPOINTING = """
import os, pathlib, signal, sys, time
checkpoint = pathlib.Path(sys.argv[1])
if checkpoint.exists():
    sys.exit(print("resumed from", checkpoint.read_text()))

def save(*_):
    print("saving", flush=True)
    while not os.path.exists(sys.argv[2]):
        time.sleep(0.02)
    time.sleep(1)
    checkpoint.write_text("step 7")
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
print("training", flush=True)
time.sleep(600)
"""


def held_until(path):
    return "python", "-c", wait_for(path)


def test_small_jobs_start_only_if_they_cannot_delay_the_large_one(fleet, tmp_path):
    first = fleet.running("--gpus", 4, "--time", "1h", "--grace", "10s", *held_until(tmp_path / "go"))
    big = fleet.submit(*WHOLE_FLEET, "true")
    endless, long, short = (fleet.submit(*limit, "true") for limit in ((), ("--time", "1d"), ("--time", "10m")))
    fleet("wait", short)

    waiting = [fleet.json("status", job) for job in (big, endless, long)]
    assert [(each["position"], each["reason_code"]) for each in waiting] == [
        (1, "no_gpus"),
        (3, "reserved"),
        (2, "reserved"),
    ]
    assert "2 whole nodes; 4 of 8 GPUs free" in waiting[0]["reason"]
    assert f"reserved for job {big}" in waiting[1]["reason"]
    assert waiting[0]["latest_start"] == pytest.approx(first.started_at + 3610)

    (tmp_path / "go").touch()
    with fleet.client() as client:
        large, *small = map(client.wait, (big, endless, long))
    assert {each.state for each in (large, *small)} == {"succeeded"}
    assert large.ended_at <= min(each.started_at for each in small)


def test_preempted_job_finishes_its_checkpoint_and_resumes_without_a_retry(fleet, tmp_path):
    fleet.running("--gpus", 4, *held_until(tmp_path / "never"))
    checkpoint, may_save = tmp_path / "checkpoint", tmp_path / "may-save"
    victim = fleet.submit("--gpus", 4, "--preemptible", "python", "-c", CHECKPOINTING, checkpoint, may_save)
    fleet.wait_for_output(victim, "training")
    script = f"print(open({str(checkpoint)!r}).read(), flush=True)\n{wait_for(tmp_path / 'go')}"
    urgent = fleet.submit("--priority", 1, "python", "-c", script)
    fleet.wait_for_output(victim, "saving")
    with fleet.client() as client:
        assert (client.status(victim).state, client.status(urgent).reason_code) == ("stopping", "preempting")
        may_save.touch()
        fleet.wait_for_output(urgent, "step 7")
        assert (client.status(victim).state, client.status(victim).position) == ("queued", 1)
        (tmp_path / "go").touch()
        ended = client.wait(victim)
    assert (ended.state, ended.attempt) == ("succeeded", 2)
    assert f"preempted for job {urgent}" in fleet("status", victim).stdout
    assert "resumed from step 7" in fleet("logs", victim).stdout


def test_raised_priority_takes_the_reserved_gpus(fleet, tmp_path):
    fleet.running("--gpus", 4, *held_until(tmp_path / "never"))
    big, small = fleet.submit(*WHOLE_FLEET, "true"), fleet.submit("true")
    with fleet.client() as client:
        assert client.status(small).position == 2
        fleet("update", small, "--priority", 1)
        assert (client.wait(small).state, client.status(big).position) == ("succeeded", 1)


def test_fair_share_outlives_the_coordinator(secure, tmp_path):
    secure.join("node")
    shell, admin = secure.shell, secure.admin
    ann, bob = (secure.variables("member", user) for user in ("ann", "bob"))
    assert admin.wait(shell.submit("--gpus", 2, "true", env=ann)).state == "succeeded"
    blocker = shell.submit("--gpus", 2, *held_until(tmp_path / "go"), env=secure.variables("member", "cy"))
    until(lambda: admin.status(blocker).state == "running")
    anns, bobs = (shell.submit("--gpus", 2, "true", env=user) for user in (ann, bob))
    assert [admin.status(job).position for job in (bobs, anns)] == [1, 2]

    kill(secure.coordinator.pid)
    secure.start_coordinator()
    assert [admin.status(job).position for job in (bobs, anns)] == [1, 2]
    (tmp_path / "go").touch()
    assert admin.wait(bobs).ended_at <= admin.wait(anns).started_at


@pytest.fixture
def limited(shell, tmp_path):
    shell.configure(
        '[coordinator.limits]\nmax_priority = 1\nmax_time = "2h"\n[coordinator.limits.bob]\nmax_priority = 5'
    )
    fleet = SecureFleet(tmp_path)
    yield fleet
    fleet.close()


def test_member_is_refused_above_their_ceiling(limited, tmp_path):
    limited.join("node")
    shell, (ann, bob) = limited.shell, (limited.variables("member", user) for user in ("ann", "bob"))
    refusal = "the highest priority that ann may give is 1, not 2"
    assert refusal in shell("submit", "--priority", 2, "true", env=ann, code=2).stderr
    anns = shell.submit("--priority", 1, *held_until(tmp_path / "never"), env=ann)
    assert refusal in shell("update", anns, "--priority", 2, env=ann, code=2).stderr
    assert "longest time limit" in shell("update", anns, "--time", "3h", env=ann, code=2).stderr
    bobs = shell.submit("--priority", 5, "true", env=bob)
    statuses = map(limited.admin.status, (anns, bobs))
    assert [(each.priority, each.time_limit) for each in statuses] == [(1, 7200), (5, 7200)]
