"""`health_script` under [agent]."""

import asyncio
import os
from contextlib import aclosing

import pytest

from nodeagent.agent.events import CodeFetched, HealthChecked
from nodeagent.agent.health_script import verdicts
from tests.cores.test_agent_core import PREPARE, Agent
from tests.faults.looking import becomes, node, once
from tests.support.shell import alive
from tests.support.waiting import until


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def verdict(path, interval=60):
    async def first():
        async with aclosing(verdicts(str(path), interval, "a")) as each:
            return await anext(each)

    return asyncio.run(first())


def test_failure_drains_the_node_under_its_running_job_and_a_success_resumes_it(shell, tmp_path):
    sick = tmp_path / "sick"
    health = script(
        tmp_path / "health", f'[ ! -e {sick} ] || {{ echo looking; echo "$NODEAGENT_NODE is hot"; exit 1; }}'
    )
    shell.configure(f'[agent]\nhealth_script = "{health}"\nhealth_interval = "0.2s"')
    shell.up("--simulate", "1x2")
    job = shell.running("sleep", "inf")
    with shell.client() as client:
        sick.touch()
        until(lambda: node(client, "sim-0").reason == "the health script failed: sim-0 is hot")
        assert node(client, "sim-0").state == "draining"
        waiting = client.submit(["true"], cwd=shell.cwd)
        once(client, waiting, lambda status: status.reason_code == "nodes_not_ready")
        assert [each.severity for each in client.diagnose() if each.check == "health"] == ["failure"]
        assert (client.status(waiting).state, client.status(job)) == ("queued", job)
        sick.unlink()
        assert client.wait(waiting).state == "succeeded"
        assert becomes(client, "sim-0", "ready").reason is None
    assert alive(job.workers[0].pid)


def test_embedded_run_waits_for_the_first_success(shell, tmp_path):
    health = script(tmp_path / "health", f"sleep 1; touch {tmp_path}/passed")
    shell.configure(f'[agent]\nhealth_script = "{health}"')
    shell("run", "--simulate", "1x1", "--", "test", "-e", tmp_path / "passed")


def test_last_look_declines_work_that_was_placed_before_the_failure():
    agent = Agent()
    agent.told(PREPARE)
    agent.feed(HealthChecked("it is hot"))
    assert agent.feed(CodeFetched("x")) == []
    assert agent.report.declined == "it is hot"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("exit 3", "it exited with code 3"),
        ("kill -9 $$", "it died of signal 9"),
        (r"printf 'a\033[2J\377' >&2; exit 1", "a [2J\N{REPLACEMENT CHARACTER}"),
        (r"head -c 5000000 /dev/zero | tr '\0' x; exit 1", "x" * 300),
    ],
    ids=["silent", "killed", "unprintable", "flood"],
)
def test_reason_is_one_bounded_printable_line(tmp_path, body, reason):
    assert verdict(script(tmp_path / "health", body)) == f"the health script failed: {reason}"


@pytest.mark.parametrize(("then", "reason"), [("exit", None), ("wait", "the health script did not finish within 2 s")])
def test_child_that_the_script_leaves_or_waits_for_is_killed(tmp_path, then, reason):
    health = script(tmp_path / "health", f"sleep inf & echo $! > {tmp_path}/pid; {then}")
    assert verdict(health, interval=1 if reason else 60) == reason
    until(lambda: not alive(int((tmp_path / "pid").read_text())))


def test_missing_script_is_a_failure(tmp_path):
    assert verdict(tmp_path / "gone").endswith("gone cannot be run: No such file or directory")


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent asks who can change its script")
@pytest.mark.parametrize("weak", ["real/health", "real", "links"])
@pytest.mark.parametrize("opened", [lambda path: path.chmod(0o775), lambda path: os.chown(path, 1, 1)])
def test_root_does_not_run_a_script_that_others_could_change(tmp_path, weak, opened):
    for folder in ("real", "links"):
        (tmp_path / folder).mkdir(0o755)
    script(tmp_path / "real/health", f"touch {tmp_path}/ran")
    (link := tmp_path / "links/health").symlink_to(tmp_path / "real/health")
    opened(tmp_path / weak)
    assert f"users other than root can change {tmp_path / weak};" in verdict(link)
    assert not (tmp_path / "ran").exists()
