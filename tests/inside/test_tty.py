"""`run --tty`."""

import pytest

from tests.support.shell import kill
from tests.support.terminal import CTRL_C, CTRL_D, Terminal
from tests.support.waiting import until


@pytest.mark.parametrize("kind", ["fleet", "shell"], ids=["local", "embedded"])
def test_shell_resizes_survives_ctrl_c_and_gives_the_job_its_exit_code(request, kind, prompt):
    flags = ["--gpus", 2, *(["--simulate", "1x2"] if kind == "shell" else [])]
    with Terminal(request.getfixturevalue(kind), "run", "--tty", *flags, "--", *prompt, rows=31, columns=101) as at:
        at.expect("ready> ")
        at.type("echo $(stty size) $TERM $CUDA_VISIBLE_DEVICES\r")
        at.expect(r"31 101 xterm-256color \d,\d")
        at.type("""sh -c 'trap "stty size" WINCH; echo at $((6 * 7)); while :; do sleep 0.05; done'\r""")
        at.expect("at 42")
        at.resize(40, 120)
        at.expect("40 120")
        at.type(CTRL_C)
        at.expect("ready> ")
        at.type("seq 20000; exit 5\r")
        at.expect(r"19999\s+20000\s")
        at.expect("exited with code 5")
        assert (at.wait(), at.restored) == (5, True)


def test_other_nodes_are_held_until_the_shell_exits(fleet, prompt):
    with Terminal(fleet, "run", "--tty", "--name", "two", "--nodes", 2, "--gpus-per-node", 1, "--", *prompt) as at:
        at.expect("ready> ")
        until(lambda: fleet.json("status", "two")["workers"][1]["exit_code"] == 0)
        assert fleet("exec", "two", "--rank", 1, "--", "printenv", "RANK").stdout == "1\n"
        at.type(CTRL_D)
        assert at.wait() == 0
    assert fleet.json("status", "two")["state"] == "succeeded"


def test_closing_the_terminal_gives_the_gpus_back_without_waiting_out_the_grace(fleet, prompt):
    with Terminal(fleet, "run", "--tty", "--name", "left", "--grace", "1h", "--", *prompt) as at:
        at.expect("ready> ")
    with fleet.client() as client:
        assert client.wait("left", timeout=60).state == "cancelled"


def test_ctrl_c_cancels_it_while_it_waits(fleet, idle):
    with Terminal(fleet, "run", "--tty", "--name", "late", "--after", idle.id, "--", "bash") as at:
        at.expect(idle.id)
        at.type(CTRL_C)
        assert at.wait() == 130
    assert fleet.json("status", "late")["state"] == "cancelled"


def test_flags_that_would_run_it_again_are_refused(fleet):
    assert "--retries" in fleet("run", "--tty", "--retries", 1, "--", "bash", code=2).stderr
    assert "not an array" in fleet("run", "--tty", "--array", 2, "--", "bash", code=2).stderr


@pytest.mark.slow
def test_shell_outlasts_the_coordinator_and_the_agent(shell, prompt):
    pids = shell.up("--simulate", "1x1")
    with Terminal(shell, "run", "--tty", "--", *prompt) as at:
        at.expect("ready> ")
        at.type("kept=41; echo $((kept - 1))\r")
        at.expect("40")
        kill(*pids.values())
        at.expect("waiting for the coordinator")
        shell.up()
        at.type("exit $((kept + 1))\r")
        assert at.wait() == 42


@pytest.mark.slow
def test_job_whose_client_was_killed_is_cancelled_and_one_that_is_attended_is_not(shell, prompt):
    shell.configure('[coordinator]\ntty_timeout = "4s"\n')
    shell.up("--simulate", "1x3")
    batch = shell.running("--", "sleep", 600)
    with Terminal(shell, "run", "--tty", "--", *prompt) as attended:
        attended.expect("ready> ")
        with Terminal(shell, "run", "--tty", "--name", "left", "--", *prompt) as left:
            left.type("echo $((6 * 7))\r")
            left.expect(r"\b42\r")
            kill(left.process.pid)
        with shell.client() as client:
            reason = client.wait("left", timeout=60).reason
            assert reason == "cancelled by the coordinator, after 4.0s with nobody at its terminal"
            assert client.status(batch).state == "running"
        attended.type("exit 5\r")
        assert attended.wait() == 5
