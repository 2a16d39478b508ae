"""`init` and `join` for an ordinary user, on hosts that are themselves containers."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest

from nodeagent.statedir import StateDir
from tests.support.shell import Shell, kill, wait_for


@pytest.fixture(scope="module")
def as_a_user():
    """Put before a command, this makes it an ordinary user's. Root would set the real host up."""
    if os.geteuid() != 0:
        yield []
        return
    command = ["unshare", "--map-user=1500", "--map-group=1500", "sh", "-c", "id -u; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        if holder.stdout.readline() != "1500\n":
            pytest.skip("needs a user namespace, or a user other than root")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials"]


@pytest.fixture
def host(as_a_user, tmp_path):
    """Makes a shell on a host of the given name: one with a NODEAGENT_HOME of its own."""
    shells = []

    def make(name):
        shells.append(shell := Shell(tmp_path / name, tmp_path / "project"))
        shell.program = [*as_a_user, *shell.program]
        return shell

    yield make
    for shell in shells:
        shell.close()
        kill(*filter(None, (daemon(shell, role) for role in ("agent", "coordinator"))))


def installed(shell):
    return shell.home / "state" / "installed"


def daemon(shell, role):
    return StateDir(installed(shell) / role).owner()


def init(shell):
    """The arguments of the join line, and of the login line."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = 10_000 + probe.getsockname()[1] % 3000 * 3  # Three in a row, below those that the kernel hands out.
    printed = shell("init", "--address", "127.0.0.1", "--port", port).stdout
    return [shlex.split(line)[1:] for line in printed.splitlines()]


@pytest.mark.slow
def test_nodes_join_and_join_again_under_a_running_job(host, tmp_path):
    first, second, laptop = host("first"), host("second"), host("laptop")
    join, login = init(first)
    laptop(*login)
    said = first(*join, "--name", "first", "--address", "127.0.0.12", "--simulate", "1x2")
    assert said.stdout.startswith("first has joined from 127.0.0.12, with 2 simulated GPUs")
    assert "without root, jobs are not isolated" in said.stderr
    assert "nothing limits their memory or CPU" in said.stderr

    join_second = [*join, "--name", "second", "--address", "127.0.0.13", "--simulate", "1x4", "--label", "rack=b"]
    script = "import os; print(os.getpid(), flush=True)\n" + wait_for(tmp_path / "go") + "print(os.getpid())"
    laptop.write({"train.py": script})

    def start(gpus):
        run = laptop.start("run", "--gpus", gpus, "--interpreter", sys.executable, "--", "python", "train.py")
        return run, run.stdout.readline()

    runs = [start(2)]
    second(*join_second)
    runs.append(start(4))

    config = installed(second) / "agent.toml"
    config.write_text(edited := config.read_text() + 'room = "cellar"\n')
    second(*join_second)
    first("init")
    assert "2 simulated GPUs" in first("join").stdout
    refusal = second(*join, "--name", "third", code=2).stderr
    assert f'{config} has name = "second"' in refusal
    assert config.read_text() == edited

    (tmp_path / "go").touch()
    for run, pid in runs:
        assert (run.stdout.read(), run.wait()) == (pid, 0), run.stderr.read()
    assert {node["name"]: node["labels"] for node in json.loads(laptop("nodes", "--json").stdout)} == {
        "first": {},
        "second": {"rack": "b", "room": "cellar"},
    }


def test_dry_runs_and_refusals_change_nothing(host):
    head, node, stranger = host("head"), host("node"), host("stranger")
    assert "would start the coordinator" in head("init", "--address", "127.0.0.1", "--dry-run").stdout
    assert not head.home.exists()

    join, _ = init(head)
    pid = daemon(head, "coordinator")
    assert head("init", "--dry-run").stdout.startswith("would restart the coordinator")
    assert daemon(head, "coordinator") == pid

    assert "would get a certificate for n1" in node(*join, "--name", "n1", "--dry-run").stdout
    for flags, complaint in [
        (["--address", "192.0.2.1"], "192.0.2.1 is not an address of this host"),
        (["--run-as", "nobody"], "only root can run jobs under other accounts"),
        (["--label", "rack"], "NAME=VALUE"),
        (["--name", "a b"], "--name"),
    ]:
        assert complaint in node(*join, *flags, code=2).stderr
    assert "joining takes HOST:PORT and --token" in node("join", code=2).stderr
    assert not node.home.exists()
    assert head.json("nodes") == []

    strangers_join, _ = init(stranger)
    stranger_token = strangers_join[-1]
    assert node.start(*join[:-1], stranger_token).wait() != 0
    assert not node.home.exists()
