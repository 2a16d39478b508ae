"""`nodeagent doctor --all`, and agents that should not both be in a fleet."""

import socket
from dataclasses import asdict

from nodeagent.doctor import network
from nodeagent.doctor.subject import Check, Subject
from tests.doctor.hosts import needs_mounts, on_a_host_where, said, shm
from tests.faults.looking import becomes
from tests.support.shell import kill


@needs_mounts
def test_each_agent_judges_its_own_limits_and_reaches_its_peers_and_an_offline_one_fails(shell):
    plain = shell.program
    on_a_host_where(shell, f"{shm('64m')}; ulimit -n 1024")
    daemons = shell.up("--simulate", "2x1")
    shell.program = plain
    found = shell.json("doctor", "--all", code=1)
    for name, peer in [("sim-0", "sim-1"), ("sim-1", "sim-0")]:
        its = [each for each in found if each["node"] == name]
        assert "1 simulated GPU" in said(its, "driver", "ok")
        assert "open files is 1024" in said(its, "limits", "failure")
        assert f"{name} has 64 MiB free in /dev/shm, and 1 GiB is needed" in said(its, "shm", "failure")
        assert f"agents/{name}" in said(its, "disk", "ok")
        assert f"reaches 1 peer: {peer}" in said(its, "network", "ok")

    kill(daemons["sim-1"])
    with shell.client() as client:
        becomes(client, "sim-1", "unreachable")
        assert [each.severity for each in client.diagnose() if each.node == "sim-1"] == ["failure"]


def test_peer_that_refuses_is_named_and_one_that_listens_is_not():
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        peers = {name: f"127.0.0.1:{each.getsockname()[1]}" for name, each in [("b", listening), ("c", deaf)]}
        [finding] = network.examine(Check("a", "network"), Subject("a", (), 0, 0, peers=peers))
    assert (finding.severity, finding.detail) == ("failure", f"a cannot reach c at {peers['c']}: Connection refused")


def test_second_agent_with_the_same_gpus_is_refused_naming_the_first(shell, nvml, tmp_path):
    shell.configure('[agent]\nname = "first"')
    shell.up(env=nvml.env)
    refusal = shell("agent", "--name", "second", "--state-dir", tmp_path / "second", env=nvml.env, code=2).stderr
    refusal = refusal.partition("refused this agent")[2]
    assert "first" in refusal
    assert any(uuid in refusal for uuid in nvml.uuids)
    with shell.client() as client:
        assert [(gpu.node, gpu.uuid) for gpu in client.gpus()] == [("first", uuid) for uuid in nvml.uuids]
        found = [asdict(each) for each in client.diagnose()]
    assert said(found, "persistence", "ok") == "on | None"
