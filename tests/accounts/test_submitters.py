"""A root agent that runs each job as its submitter."""

import os
from dataclasses import replace

import psutil
import pytest

from nodeagent.agent.assignment import NodeSettings
from nodeagent.agent.supervisors import Supervisors
from nodeagent.errors import RefusedError
from tests.accounts.host import TEAM, UIDS
from tests.support.shell import alive, finish, kill
from tests.support.waiting import until


def running(host, name, script):
    """The job's status, and what it knows of its own place, once it has run `script`."""
    job = host.user(name).submit("--shell", "--", f"{script}; env; echo ready; exec sleep 600")
    lines = host.admin.wait_for_output(job, "\nready\n").splitlines()
    with host.admin.client() as client:
        return client.status(job), dict(line.split("=", 1) for line in lines if "=" in line)


def test_job_runs_as_its_submitter_and_nobody_else_can_reach_its_files(host):
    script = "echo ids=$(id -u),$(id -G),$(umask); echo fds=$(ls /proc/self/fd); echo x > $NODEAGENT_OUTPUT_DIR/out"
    job, seen = running(host, "alice", script)
    assert (seen["ids"], seen["fds"]) == (f"{UIDS['alice']},{UIDS['alice']} {TEAM},0027", "0 1 2 3")
    assert [seen[name] for name in ("HOME", "USER", "SHELL")] == ["/home/alice", "alice", "/bin/sh"]
    assert seen["NODEAGENT_LABEL_RACK"] == "r7"
    supervisors = psutil.Process(job.workers[0].pid).parents()[:2]
    assert {uid for each in supervisors for uid in each.uids()} == {UIDS["alice"]}

    names = ("NODEAGENT_CODE_DIR", "NODEAGENT_CACHE_DIR", "NODEAGENT_VENV_CACHE", "VIRTUAL_ENV")
    for folder in (*(seen[name] for name in names), os.path.dirname(seen["UV_CACHE_DIR"])):
        assert (host.can("alice", "ls", folder), host.can("bob", "test", "-x", folder)) == (True, False), folder
    record = host.state / "attempts" / seen["NODEAGENT_ATTEMPT_ID"]
    for path in (*host.state.iterdir(), record / "record.json", record / "socket"):
        assert not host.can("alice", "test", "-r", path, "-o", "-w", path), path

    host.user("alice")("cp", f"{job.id}:out", "copy")
    assert (host.user("alice").cwd / "copy").read_text() == "x\n"
    host.user("alice")("cancel", job.id)


def test_venvs_are_built_listed_and_pruned_for_each_user_apart(host):
    alice, bob = host.user("alice"), host.user("bob")
    for user in (alice, bob):
        user.write({"needs.txt": "dep\n"})
    command = ("run", "--requirements", "needs.txt", "--", "python", "-c", "import dep; print(dep.__file__)")
    runs = {name: host.user(name).start(*command) for name in ("alice", "bob")}
    for name, run in runs.items():
        file = finish(run).stdout.split()[-1]
        assert file.startswith(f"{host.cache}/users/{name}/")
        assert os.stat(file).st_uid == UIDS[name]
    assert len(bob.json("venv", "prune")) == 1
    assert (len(alice.json("venv", "list")), len(bob.json("venv", "list"))) == (1, 0)
    assert len(host.admin.json("venv", "prune")) == 1


@pytest.mark.parametrize(
    ("user", "why"),
    [("carol", "no Unix account 'carol'"), ("toor", "never run as root"), ("trainer", "never run as a system account")],
)
def test_job_of_a_user_with_no_ordinary_account_fails_and_says_why(host, user, why):
    said = host.user(user)("run", "--", "true", code=1).stderr
    assert why in said
    assert "try: " in said


def test_result_file_that_is_a_link_to_roots_file_is_not_read(host):
    secret = host.folder / "secret.json"
    secret.write_text('{"attempt_id": "", "phase": 5, "failure": {"node": "", "message": "canary"}}')
    secret.chmod(0o600)
    job, seen = running(host, "bob", "true")
    theirs = host.state / "attempts" / seen["NODEAGENT_ATTEMPT_ID"] / "supervisor"
    assert host.can("bob", "ln", "-sf", secret, theirs / "result.json")
    assert host.can("bob", "mkdir", "-p", theirs / "left/behind")
    supervisors = psutil.Process(job.workers[0].pid).parents()[:2]
    for each in supervisors:
        each.suspend()
    kill(*(each.pid for each in supervisors))
    with host.admin.client() as client:
        status = next(each for each in client.watch(job.id) if each.attempts[0].failure)
        client.cancel(job.id)
    assert status.attempts[0].failure.code == "supervisor_killed"
    until(lambda: not alive(job.workers[0].pid) and not theirs.parent.exists())
    assert secret.exists()


def test_attempts_from_before_run_as_stay_readable_and_closed_to_accounts(new_host):
    admin = new_host.admin
    new_host.up(None)
    job = admin.submit("--shell", "--", "echo earlier $NODEAGENT_CODE_DIR")
    code = admin.wait_for_output(job, "\n").split()[-1]
    kill(new_host.pids["sim-0"])
    new_host.up("trainer")
    assert "earlier" in admin("logs", job).stdout
    assert os.path.isdir(code)
    assert not new_host.can("trainer", "test", "-x", code)


def test_run_as_that_cannot_be_honoured_is_refused_at_start(tmp_path, monkeypatch):
    node = NodeSettings("node", "127.0.0.1", str(tmp_path / "state"), str(tmp_path / "cache"), "", (1, 2))
    os.mkdir(node.state_dir)
    for uid, run_as, why in [(0, "root", "as root"), (0, "submitter", "cannot enter"), (7, "submitter", "is root")]:
        monkeypatch.setattr(os, "geteuid", lambda uid=uid: uid)
        with pytest.raises(RefusedError, match=why):
            Supervisors(replace(node, run_as=run_as), None)
