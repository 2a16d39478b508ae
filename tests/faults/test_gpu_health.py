"""What a GPU's faults do to jobs and to placement. The GPUs are simulated."""

import pytest

from tests.faults.looking import becomes, gpu_states, in_attempt, node, once, output
from tests.support.shell import alive, kill
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def client(shell):
    shell.configure('[agent]\ngpu_timeout = "3s"')
    shell.daemons = shell.up("--simulate", "2x4")
    with shell.client() as client:
        yield client


def restart(shell, *names):
    kill(*(shell.daemons[name] for name in names))
    shell.daemons = shell.up()


def test_applications_xid_is_counted_and_a_fatal_one_quarantines_across_restarts_until_resume(shell, client):
    job = shell.running("--fault-retries", 1, "sleep", "inf")
    for _ in range(2):
        shell("local", "fault", "sim-0:0", "xid=31")
    until(lambda: client.gpus()[0].xids == {"31": 2})
    assert (client.status(job), client.gpus()[0].reason) == (job, None)

    shell("local", "fault", "sim-0:0", "xid=79")
    retry = in_attempt(client, job, 2)
    assert (retry.attempts[0].reason_code, retry.nodes[0].name) == ("gpu_fault", "sim-1")
    assert "Xid 79" in retry.attempts[0].reason
    restart(shell, "sim-0", "coordinator")
    assert gpu_states(client, "sim-0") == ["quarantined", "free", "free", "free"]
    whole = client.submit(["true"], gpus=4, cwd=shell.cwd)
    client.drain("sim-0")
    assert "GPU 0 is still out of service: Xid 79" in shell("resume", "sim-0").stderr
    assert client.status(whole).state == "queued"
    shell("resume", "sim-0:0")
    assert client.wait(whole).workers[0].gpus == (0, 1, 2, 3)
    restart(shell, "sim-0")
    assert gpu_states(client, "sim-0") == ["free"] * 4


def test_lost_gpu_stays_listed_as_missing_and_new_pins_hit_the_right_uuids(shell, client):
    uuids = [gpu.uuid for gpu in client.gpus()[:4]]
    job = shell.running("--gpus", 3, "--retries", 1, "sleep", "inf")
    shell("local", "fault", "sim-0:2", "lost")
    retry = in_attempt(client, job, 2)
    assert (retry.attempts[0].reason_code, retry.nodes[0].name) == ("gpu_fault", "sim-1")
    restart(shell, "sim-0")
    assert [gpu.uuid for gpu in client.gpus() if gpu.state == "missing"] == [uuids[2]]
    pins = client.submit("echo $CUDA_VISIBLE_DEVICES $NODEAGENT_GPU_UUIDS", shell=True, gpus=3, cwd=shell.cwd)
    assert output(client, client.wait(pins)) == f"0,1,2 {uuids[0]},{uuids[1]},{uuids[3]}\n"

    shell("local", "fault", "sim-0:2", "clear")
    until(lambda: gpu_states(client, "sim-0") == ["free", "free", "quarantined", "free"])
    shell("local", "fault", "sim-0:2", "lost")
    until(lambda: "missing" in gpu_states(client, "sim-0"))
    client.resume(f"sim-0:{uuids[2]}")
    until(lambda: gpu_states(client, "sim-0") == ["free"] * 3)


def test_memory_errors_stop_no_job_but_take_the_blame_for_its_crash(shell, client):
    survivor, victim = (shell.running("--fault-retries", 1, "sleep", "inf") for _ in range(2))
    shell("local", "fault", "sim-0:0", "remap")
    shell("local", "fault", "sim-0:1", "ecc")
    until(lambda: all(gpu.reason for gpu in client.gpus()[:2]))
    kill(victim.workers[0].pid)
    assert "ECC" in in_attempt(client, victim, 2).attempts[0].reason
    assert client.status(survivor) == survivor
    client.wait(client.cancel(survivor))
    assert gpu_states(client, "sim-0")[:2] == ["quarantined"] * 2
    client.resume("sim-0")
    until(lambda: gpu_states(client, "sim-0")[:2] == ["quarantined", "free"])  # No `resume` mends a failed remap.
    restart(shell, "sim-0")
    assert gpu_states(client, "sim-0")[:2] == ["quarantined", "free"]


def test_gpu_that_a_colleague_uses_is_skipped_and_one_that_drives_a_display_is_not(shell, client):
    shell("local", "fault", "sim-0:1", "display")
    shell("local", "fault", "sim-0:0", "foreign")
    until(lambda: gpu_states(client, "sim-0") == ["foreign", "free", "free", "free"])
    assert shell.json("gpus")[0]["reason"].startswith("in use by ")
    assert all(fact in client.gpus()[0].reason for fact in ("(pid ", " GiB)"))
    assert client.wait(client.submit(["true"], cwd=shell.cwd)).workers[0].gpus == (1,)
    shell("local", "fault", "sim-0:0", "clear")
    until(lambda: gpu_states(client, "sim-0") == ["free"] * 4)


def test_hung_driver_degrades_its_node_whose_jobs_run_on_and_can_be_cancelled(shell, client):
    kept, cancelled = shell.running("sleep", "inf"), shell.running("sleep", "inf")
    shell("local", "fault", "sim-0:0", "hang")
    degraded = becomes(client, "sim-0", "degraded")
    assert "did not answer" in degraded.reason
    assert client.wait(client.cancel(cancelled)).state == "cancelled"
    assert client.wait(client.submit(["true"], cwd=shell.cwd)).nodes[0].name == "sim-1"
    assert node(client, "sim-0").sample_age > degraded.sample_age >= 3
    shell("local", "fault", "sim-0:0", "clear")
    assert becomes(client, "sim-0", "ready").sample_age is None
    assert (client.status(kept), alive(kept.workers[0].pid)) == (kept, True)


def test_agent_that_starts_on_a_mismatched_driver_says_so_and_keeps_its_jobs(shell, client):
    job = shell.running("sleep", "inf")
    shell("local", "fault", "sim-0:0", "mismatch")
    restart(shell, "sim-0")
    degraded = becomes(client, "sim-0", "degraded")
    assert (degraded.gpus, "drain, then reboot" in degraded.reason) == (4, True)
    waiting = client.submit(["true"], nodes=2, gpus_per_node=1, cwd=shell.cwd)
    once(client, waiting, lambda status: status.reason_code == "nodes_not_ready")
    assert client.status(job) == job
