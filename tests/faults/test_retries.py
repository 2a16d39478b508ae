"""Retries, and drains."""

import pytest

from nodeagent import NotFoundError, RefusedError
from tests.faults.looking import becomes, gpu_states, in_attempt, node, once, output
from tests.support.shell import alive, wait_for
from tests.support.waiting import until

# Rank 1 fails in the first two attempts, once every rank has spoken.
THIRD_TIME_LUCKY = """
echo attempt $NODEAGENT_ATTEMPT
cd $NODEAGENT_OUTPUT_DIR; touch $NODEAGENT_ATTEMPT.$RANK
[ $NODEAGENT_ATTEMPT = 3 ] && exit 0
[ $RANK = 1 ] || exec sleep inf
until [ $(ls $NODEAGENT_ATTEMPT.* | wc -l) = $WORLD_SIZE ]; do sleep 0.02; done
exit 42
"""
GANG = ("--nodes", 2, "--gpus-per-node", 2)


def test_retry_restarts_every_rank_after_a_growing_wait_and_run_follows_it(fleet):
    result = fleet("run", "--name", "lucky", *GANG, "--retries", 2, "sh", "-c", THIRD_TIME_LUCKY)
    assert sorted(result.stdout.splitlines()) == [f"[rank {r}] attempt {n}" for r in range(4) for n in (1, 2, 3)]
    assert "attempt 2 ended: on sim-0, rank 1 exited with code 42" in result.stderr
    first, second, third = fleet.json("status", "lucky")["attempts"]
    assert [each["reason_code"] for each in (first, second, third)] == ["worker_failed", "worker_failed", "succeeded"]
    assert second["started_at"] - first["ended_at"] >= 1
    assert third["started_at"] - second["ended_at"] >= 2
    assert fleet("status", "lucky").stdout.count("rank 1 exited with code 42") == 2
    assert fleet("logs", "lucky", "--rank", 3).stdout == "attempt 3\n"
    assert fleet("logs", "lucky", "--rank", 3, "--attempt", 1).stdout == "attempt 1\n"
    assert "has no attempt 4" in fleet("logs", "lucky", "--attempt", 4, code=2).stderr


def test_job_fails_with_its_last_attempts_code_once_its_retries_are_spent(fleet):
    fleet("run", "--retries", 1, "sh", "-c", "exit 1$NODEAGENT_ATTEMPT", code=12)


def test_job_that_is_cancelled_while_it_backs_off_keeps_its_logs_and_runs_no_more(fleet):
    with fleet.client() as client:
        job = client.submit(["sh", "-c", "echo tried; exit 3"], retries=50, cwd=fleet.cwd)
        waiting = once(client, job, lambda status: status.reason_code == "backing_off")
        assert "rank 0 exited with code 3" in waiting.reason
        ended = client.wait(client.cancel(job))
        assert (ended.state, ended.attempts[0].failure.exit_code) == ("cancelled", 3)
        assert output(client, job, attempt=1) == "tried\n"


def test_time_limit_is_not_retried(fleet):
    fleet("run", "--name", "late", "--retries", 3, "--time", "1s", "sleep", "inf", code=124)
    assert fleet.json("status", "late")["attempt"] == 1


@pytest.mark.slow
def test_ray_job_is_retried_on_a_new_cluster_which_outlives_its_driver_at_the_time_limit(fleet, minimal_ray):
    program = """
import os, signal, sys, time, ray
if os.environ["NODEAGENT_ATTEMPT"] == "1":
    sys.exit(3)
ray.init()
Learner = ray.remote(num_gpus=1, num_cpus=0)(type("Learner", (), {"save": lambda self: os.environ["NODEAGENT_NODE"]}))
learners = [Learner.remote() for _ in range(2)]
save = lambda: sorted(ray.get([each.save.remote() for each in learners]))
save()
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved", save()), os._exit(0)))
print("ready")
time.sleep(999)
"""
    flags = ["--ray", "--nodes", 2, "--gpus-per-node", 1, "--retries", 2, "--time", "1h", "--interpreter", minimal_ray]
    job = fleet.submit(*flags, "python", "-c", program)
    fleet.wait_for_output(job, "ready")
    with fleet.client() as client:
        ended = client.wait(client.update(job, time=1))
        assert [attempt.reason_code for attempt in ended.attempts] == ["worker_failed", "time_limit"]
        assert "saved ['sim-0', 'sim-1']" in output(client, ended)


def test_job_with_retries_is_warned_only_where_no_output_folder_is_shared(fleet, shell):
    assert "warning" not in fleet("submit", "--retries", 1, "true").stderr
    shell.start("coordinator", stderr=None)  # With no --output-root, which `local up` would give it.
    shell.start("agent", "--name", "lone", "--simulate", "1x1", stderr=None)
    until(lambda: (shell.home / "state/local/coordinator/endpoints.json").exists())
    with shell.client() as client:
        becomes(client, "lone", "ready")
    assert "no shared `output_root`" in shell("run", "--retries", 1, "true").stderr
    assert "warning" not in shell("run", "true").stderr


def test_drain_lets_jobs_finish_and_its_deadline_moves_the_rest(fleet, tmp_path):
    finishing = fleet.running("python", "-c", wait_for(tmp_path / "go"))
    movable, bound = fleet.running("--retries", 1, "sleep", "inf"), fleet.running("sleep", "inf")
    with fleet.client() as client:
        try:
            fleet("drain", "sim-0", "--reason", "a new fan")
            assert (node(client, "sim-0").state, node(client, "sim-0").reason[-11:]) == ("draining", ": a new fan")
            assert client.wait(client.submit(["true"], cwd=fleet.cwd)).nodes[0].name == "sim-1"
            (tmp_path / "go").touch()
            assert client.wait(finishing).state == "succeeded"
            assert alive(movable.workers[0].pid)
            client.drain("sim-0", deadline=0.2)
            assert in_attempt(client, movable, 2).nodes[0].name == "sim-1"
            assert client.wait(bound).failure.code == "drained"
        finally:
            fleet("resume", "sim-0")
        assert node(client, "sim-0").state == "ready"


def test_drained_gpu_is_passed_over_and_stops_only_the_job_that_holds_it(fleet):
    neighbour, holder = fleet.running("sleep", "inf"), fleet.running("sleep", "inf")
    with fleet.client() as client:
        try:
            client.drain("sim-0:1", deadline="0s")
            assert client.wait(holder).failure.code == "drained"
            assert gpu_states(client, "sim-0") == ["allocated", "quarantined", "free", "free"]
            assert client.wait(client.submit(["true"], cwd=fleet.cwd)).workers[0].gpus == (2,)
        finally:
            client.resume("sim-0:1")
        assert client.status(neighbour).state == "running"


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda client: client.drain("sim0"), NotFoundError, "there is no node 'sim0'\n  try: sim-0"),
        (lambda client: client.drain("sim-0:9"), NotFoundError, "sim-0 has no GPU '9'"),
        (lambda client: client.drain("sim-0:"), NotFoundError, "sim-0 has no GPU ''"),
        (lambda client: client.drain("sim-0", deadline="soon"), RefusedError, "--deadline must be a duration"),
        (lambda client: client.drain("sim-0", reason="a\x1b[2J"), RefusedError, "printable"),
        (lambda client: client.forget("sim-0:1"), RefusedError, "only a whole node"),
        (lambda client: client.submit(["true"], signal="USR1@1m", in_place=True), RefusedError, "needs --time"),
        (lambda client: client.submit(["true"], signal="KILL@1m", time="1h"), RefusedError, "such as USR1@10m"),
        (lambda client: client.submit(["true"], signal="usr1@2h", time="1h"), RefusedError, "before --time"),
        (lambda client: client.submit(["true"], lease=0), RefusedError, "--lease must be between 1s and 366d"),
        (lambda client: client.submit(["true"], retries=101), RefusedError, "from 0 to 100"),
    ],
)
def test_bad_request_is_refused_with_its_cause(fleet, monkeypatch, call, error, complaint):
    monkeypatch.chdir(fleet.cwd)
    with fleet.client() as client, pytest.raises(error, match=complaint):
        call(client)
