"""Getting inside where there is TLS and more than one user, and where a part is from an earlier release."""

import subprocess
from pathlib import Path

import pytest

from nodeagent import NodeagentError
from tests.support.shell import alive, finish, kill
from tests.support.terminal import Terminal
from tests.support.waiting import until

# An agent that does not say that it takes visits, as none did before they existed.
OLDER_AGENT = """
import sys
if "agent" in sys.orig_argv:
    import dataclasses, nodeagent.agent.host as host
    inspect = host.inspect_host
    host.inspect_host = lambda *facts: dataclasses.replace(inspect(*facts), takes_visits=False)
"""


@pytest.mark.slow
def test_only_the_owner_gets_in_and_only_until_they_are_revoked(secure, prompt):
    secure.join("node")
    ada, eve = (secure.variables("member", name) for name in ("ada", "eve"))
    with Terminal(secure.shell, "run", "--tty", "--name", "hers", "--", *prompt, env=ada) as terminal:
        terminal.expect("ready> ")
        for attempt in (["exec", "hers", "--", "true"], ["forward", "hers", 80], ["stacks", "hers"]):
            assert "is ada's" in secure.shell(*attempt, env=eve, code=2).stderr

        script = f"echo $$; cat > {secure.folder}/typed"
        process = secure.shell.start("exec", "hers", "--", "sh", "-c", script, env=ada, stdin=subprocess.PIPE)
        pid = int(process.stdout.readline())
        terminal.type("echo $((6 * 7))\r")
        terminal.expect("42")
        secure.admin.revoke(user="ada")
        print("too late", file=process.stdin, flush=True)
        assert "revoked" in finish(process, code=2).stderr
        until(lambda: not alive(pid))
        assert (secure.folder / "typed").read_text() == ""
    entry = next(each for each in secure.audit_log() if each.get("program") == "sh")
    assert (entry["user"], entry["action"], entry["outcome"]) == ("ada", "Exec", "ok")


@pytest.mark.slow
def test_older_agent_older_supervisor_and_absent_node_each_say_so(shell):
    older = shell.write({"older/sitecustomize.py": OLDER_AGENT}) / "older"
    pids = shell.up("--simulate", "1x1", env={"PYTHONPATH": str(older)})
    job = shell.running("--", "sleep", 600)
    assert "the agent of sim-0 is too old" in shell("exec", job.id, "--", "true", code=2).stderr
    assert "too old for --tty" in shell("run", "--tty", "--", "bash", code=2).stderr

    kill(pids["sim-0"])
    with shell.client() as client:
        until(lambda: client.nodes()[0].state == "unreachable")
        assert [(group.ranks, group.problem) for group in client.stacks(job)] == [((0,), "sim-0 is offline")]
        shell.up()
        assert client.exec(job, ["true"]).returncode == 0
        [door] = Path(shell.home).glob("state/**/attempts/*/door")
        door.unlink()  # An earlier release made none.
        with pytest.raises(NodeagentError, match="started by an earlier release"):
            client.exec(job, ["true"])


@pytest.mark.slow
@pytest.mark.parametrize(("daemon", "why"), [("sim-0", "sim-0 is offline"), ("coordinator", "broke")])
def test_command_is_hung_up_when_its_way_in_breaks_and_the_job_runs_on(shell, daemon, why):
    pids = shell.up("--simulate", "1x1")
    job = shell.running("--", "sleep", 600)
    process = shell.start("exec", job.id, "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(process.stdout.readline())
    kill(pids[daemon])
    assert why in finish(process, code=1).stderr
    until(lambda: not alive(pid))
    assert alive(job.workers[0].pid)
    shell.up()
