"""Silence kills nothing. The node `far` reaches the coordinator through a proxy."""

import json
import time

import pytest

from nodeagent import RefusedError, UnavailableError
from tests.faults.looking import becomes, gpu_states, in_attempt, node, once, output, power_off
from tests.support.proxy import Proxy
from tests.support.shell import alive, kill, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# Every attempt writes down the moments at which it was alive, and takes all of its grace.
DIARIST = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while True:
    with open(os.environ["NODEAGENT_OUTPUT_DIR"] + "/" + os.environ["NODEAGENT_ATTEMPT"], "a") as diary:
        print(time.monotonic(), file=diary)
    time.sleep(0.02)
"""


@pytest.fixture
def network(shell, tmp_path):
    """A client, and the proxy. Jobs of one node go to `far` first, and then to `sim-0`."""
    shell.configure('[coordinator]\nnode_timeout = "1s"')
    shell.up("--simulate", "1x1")
    state = shell.home / "state/local/coordinator"
    proxy = Proxy(json.loads((state / "endpoints.json").read_text())["agents"])
    identity = ["--name", "far", "--simulate", "1x1", "--address", "127.0.0.9", "--state-dir", tmp_path / "far"]
    shell.start("agent", *identity, "--coordinator", proxy.address, "--token-file", state / "agent-token", stderr=None)
    with shell.client() as client:
        becomes(client, "far", "ready")
        yield client, proxy
        proxy.mend()
        for job in client.jobs():
            client.wait(client.cancel(job))
        until(lambda: {gpu.state for gpu in client.gpus()} == {"free"} and node(client, "far").state == "ready")
    proxy.close()


def test_job_runs_on_marked_and_is_not_retried_however_long_its_node_is_silent(shell, network, tmp_path):
    client, proxy = network
    program = f"print('before')\n{wait_for(tmp_path / 'go')}print('during')\nraise SystemExit(7)"
    job = shell.running("--fault-retries", 3, "python", "-c", program)
    shell.wait_for_output(job, "before")
    proxy.cut()
    marked = once(client, job, lambda status: status.nodes[0].unreachable)
    assert (marked.state, marked.reason.partition("; ")[2]) == ("running", "no word from far, unreachable")
    assert client.wait(client.submit(["sleep", "2"], cwd=shell.cwd)).nodes[0].name == "sim-0"  # Past the timeout.
    assert (client.status(job).attempt, alive(job.workers[0].pid)) == (1, True)
    (tmp_path / "go").touch()
    until(lambda: not alive(job.workers[0].pid))
    proxy.mend()
    assert (client.wait(job).exit_code, output(client, job)) == (7, "before\nduring\n")


def test_node_rejoins_unaided_after_a_pause_that_only_the_keepalives_notice(shell, network):
    client, proxy = network
    job = shell.running("sleep", "inf")
    proxy.pause()
    becomes(client, "far", "unreachable")
    proxy.mend()
    becomes(client, "far", "ready")
    assert client.status(job) == job
    assert alive(job.workers[0].pid)


def test_short_gap_changes_nothing_and_after_a_long_one_the_lease_keeps_attempt_and_retry_apart(shell, network):
    client, proxy = network
    job = shell.running("--lease", "5s", "--grace", "1s", "--retries", 1, "python", "-c", DIARIST)
    proxy.pause()
    time.sleep(1)  # The gap itself.
    proxy.mend()
    diaries = shell.cwd / job.nodes[0].output_dir
    until(lambda: (diaries / "1").exists() and len((diaries / "1").read_text().split()) > 300)  # Over one lease.
    assert client.status(job) == job

    proxy.pause()
    retry = in_attempt(client, job, 2)
    assert (retry.attempts[0].reason_code, retry.nodes[0].name) == ("lease_expired", "sim-0")
    until(lambda: (diaries / "2").exists() and (diaries / "2").read_text())
    assert float((diaries / "1").read_text().split()[-1]) < float((diaries / "2").read_text().split()[0])
    assert not alive(job.workers[0].pid)


def test_gang_whose_reachable_peer_fails_is_retried_and_its_leftovers_stop_when_the_node_returns(shell, network):
    client, proxy = network
    job = shell.running("--nodes", 2, "--fault-retries", 1, "sleep", "inf")
    leftover, peer = (worker.pid for worker in job.workers)
    proxy.cut()
    becomes(client, "far", "unreachable")
    kill(peer)
    waiting = once(client, job, lambda status: status.state == "queued")
    assert (waiting.attempts[0].reason_code, waiting.attempts[0].failure.node) == ("node_lost", "far")
    assert alive(leftover)
    proxy.mend()
    in_attempt(client, job, 2)
    assert not alive(leftover)


def test_forgotten_nodes_job_is_retried_and_the_node_is_cleaned_up_should_it_return(shell, network):
    client, proxy = network
    job = shell.running("--retries", 1, "sleep", "inf")
    with pytest.raises(RefusedError, match="far is connected"):
        client.forget("far")
    proxy.cut()
    becomes(client, "far", "unreachable")
    shell("forget", "far")
    assert in_attempt(client, job, 2).attempts[0].reason_code == "node_forgotten"
    assert [each.name for each in client.nodes()] == ["sim-0"]
    proxy.mend()
    until(lambda: gpu_states(client, "far") == ["free"])
    assert not alive(job.workers[0].pid)


def test_silent_nodes_last_words_can_be_read(shell, network):
    client, proxy = network
    job = shell.running("sh", "-c", "seq 100000; echo last words; exec sleep inf")

    def falls_silent_once_they_have_arrived():
        proxy.mend()
        becomes(client, "far", "ready")
        proxy.cut()
        becomes(client, "far", "unreachable")
        return "last words" in shell("logs", job.id, code=1).stdout

    until(falls_silent_once_they_have_arrived)
    with pytest.raises(UnavailableError, match="far is offline"):
        output(client, job)
    words = shell("logs", job.id, code=1).stdout
    assert words.endswith("100000\nlast words\n")
    assert "before this are on far, which is offline" in words


def test_two_gangs_that_each_lose_half_release_everything_and_one_restarts_whole(shell):
    daemons = shell.up("--simulate", "4x1")
    first, second = (shell.running("--nodes", 2, "--retries", 1, "sleep", "inf") for _ in range(2))
    with shell.client() as client:
        for lost in (first.workers[1], second.workers[0]):
            power_off(daemons[lost.node], [lost.pid])
            becomes(client, lost.node, "unreachable")
            client.forget(lost.node)
        assert [part.name for part in in_attempt(client, first, 2).nodes] == ["sim-0", "sim-3"]
        assert (client.status(second).state, client.status(second).workers) == ("queued", ())
        assert [gpu.job for gpu in client.gpus()] == [first.id, first.id]
    assert not any(alive(worker.pid) for worker in (*first.workers, *second.workers))
