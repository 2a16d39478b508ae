"""`exec`, with pipes and at a terminal."""

import json
import os
import signal
import subprocess

import pytest

from nodeagent import RefusedError
from tests.support.shell import alive, finish
from tests.support.terminal import CTRL_C, Terminal
from tests.support.waiting import until

SETTING = "import json, os, sys; print(json.dumps([dict(os.environ), os.getcwd(), sys.prefix]), flush=True)"
SLEEPER = ["sh", "-c", "echo $$; exec sleep 600"]


def test_command_has_its_workers_venv_variables_folder_and_gpus(fleet):
    fleet.write({"setup.sh": "export FROM_SETUP=yes\n"})
    flags = ["--nodes", 2, "--gpus-per-node", 2, "--setup", "setup.sh", "--secret", "KEY"]
    job = fleet.running(*flags, "--", "python", "-c", f"{SETTING}; import time; time.sleep(600)", env={"KEY": "k"})
    workers = until(lambda: (out := fleet("logs", job.id, "--rank", 3).stdout).endswith("\n") and json.loads(out))
    ours = json.loads(fleet("exec", job.id, "--rank", 3, "--", "python", "-c", SETTING, env={"LEAK": "1"}).stdout)
    assert ours == workers
    assert [ours[0][name] for name in ("RANK", "FROM_SETUP", "KEY")] == ["3", "yes", "k"]


def test_rank_counts_within_its_group(fleet):
    group = "{workers: 2, gpus_per_worker: 1, command: sleep 600}"
    fleet.write({"job.yaml": f"groups:\n  train: {group}\n  serve: {group}\n"})
    job = fleet.running("-f", "job.yaml")
    asked = ["--group", "serve", "--rank", 1, "--", "printenv", "NODEAGENT_GROUP", "RANK", "CUDA_VISIBLE_DEVICES"]
    assert fleet("exec", job.id, *asked).stdout.split() == ["serve", "1", str(job.workers[3].gpus[0])]


def test_pipes_carry_every_byte_and_the_exit_code(fleet, idle):
    data = os.urandom(5 << 20)
    script = "cat; echo trouble >&2; exit 7"
    process = fleet.start("exec", idle.id, "--", "sh", "-c", script, stdin=subprocess.PIPE, text=False)
    assert (*process.communicate(data), process.returncode) == (data, b"trouble\n", 7)
    with fleet.client() as client:
        assert client.exec(idle, ["head", "-c", 3], input=data).stdout == data[:3]
        assert client.exec(idle, ["sh", "-c", "kill -9 $$"]).returncode == 137
        assert client.exec(idle, ["sh", "-c", "sleep 600 & echo left"]).stdout == b"left\n"
        missing = client.exec(idle, ["no-such-program"])
        assert (missing.returncode, missing.stderr) == (127, b"error: cannot run no-such-program: no such command\n")
        assert client.status(idle).state == "running"


def test_terminal_has_its_size_and_resizes_and_ctrl_c_reaches_only_the_foreground(fleet, idle, prompt):
    with Terminal(fleet, "exec", idle.id, "--rank", 1, "--", *prompt, rows=31, columns=101) as terminal:
        terminal.expect("ready> ")
        terminal.type("echo $(stty size) $TERM $RANK\r")
        terminal.expect("31 101 xterm-256color 1")
        terminal.type("""sh -c 'trap "stty size" WINCH; echo at $((6 * 7)); while :; do sleep 0.05; done'\r""")
        terminal.expect("at 42")
        terminal.resize(40, 120)
        terminal.expect("40 120")
        terminal.type(CTRL_C)
        terminal.expect("ready> ")
        terminal.type("exit $(($? - 100))\r")
        assert (terminal.wait(), terminal.restored) == (30, True)
    assert fleet.json("status", idle.id)["state"] == "running"


def test_ctrl_c_without_a_terminal_interrupts_the_command(fleet, idle):
    script = "trap 'echo saved; exit 3' INT; echo ready; while :; do sleep 0.05; done"
    process = fleet.start("exec", idle.id, "--", "sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert finish(process, code=3).stdout == "saved\n"


def test_command_ends_with_its_caller_even_while_it_ignores_a_flood_of_input(fleet, idle):
    with open("/dev/zero") as flood:
        process = fleet.start("exec", idle.id, "--", *SLEEPER, stdin=flood)
        pid = int(process.stdout.readline())
    process.kill()
    until(lambda: not alive(pid))


def test_command_and_what_it_detached_end_with_the_attempt(fleet, idle):
    script = "setsid nohup sleep 600 >/dev/null 2>&1 & echo $! $$; exec sleep 600"
    process = fleet.start("exec", idle.id, "--", "sh", "-c", script)
    pids = [int(word) for word in process.stdout.readline().split()]
    assert list(map(alive, pids)) == [True, True]
    fleet("cancel", idle.id, "--wait")
    assert not any(map(alive, pids))
    said = process.communicate()[1]
    assert process.returncode == 137 or "the attempt has ended" in said  # Either may be killed first.
    assert "has ended: it was cancelled" in fleet("exec", idle.id, "--", "true", code=2).stderr


def test_refusals_name_the_cause(fleet, idle):
    waiting = fleet.submit("--after", idle.id, "--", "true")
    with fleet.client() as client:
        for job, command, where, why in [
            (idle, ["true"], {"rank": 2}, "has no rank 2; its last is 1"),
            (idle, ["true"], {"rank": -1}, "a rank is a whole number"),
            (idle, ["true"], {"group": "serve"}, "has no group 'serve'"),
            (idle, ["a\0b"], {}, "NUL"),
            (idle, [], {}, "no command"),
            (idle, "ls -l", {}, "a list of arguments"),
            (waiting, ["true"], {}, "is not running yet"),
        ]:
            with pytest.raises(RefusedError, match=why):
                client.exec(job, command, **where)
