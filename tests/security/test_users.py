"""Tokens, logins, what members see of each other, secrets, limits and the audit log."""

import asyncio
import json
import stat
import subprocess
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest

from nodeagent import RefusedError
from nodeagent.config import CoordinatorConfig
from nodeagent.coordinator import main
from nodeagent.statedir import StateDir
from nodeagent.wire.channel import Target, bearer
from nodeagent.wire.v1 import coordinator_pb2, coordinator_pb2_grpc
from tests.support.shell import SCRIPTS, finish, kill, wait_for

pytestmark = pytest.mark.slow

CANARY = "canary-7f3a9c"


def as_user(shell, name):
    token = shell("token", "create", "--user", name).stdout.strip()
    endpoints = json.loads((shell.home / "state/local/coordinator/endpoints.json").read_text())
    return {"env": {"NODEAGENT_COORDINATOR": endpoints["grpc"], "NODEAGENT_TOKEN": token}}


def test_login_pins_the_fleet_and_lasts_until_its_token_is_revoked(secure):
    shell, made = secure.shell, secure.admin.create_token("member", user="ada")
    login = shell.home / "login.json"
    shell("login", made.address, "--token", made.token, "--dry-run")
    assert "missing or wrong" in shell("login", made.address, "--token", "0" * 48 + made.token[48:], code=2).stderr
    assert not login.exists()
    typed = shell.start("login", made.address, stdin=subprocess.PIPE)
    assert "as ada, a member" in typed.communicate(f"\ufeff {made.token[:70]}\r\n{made.token[70:]}\r\n")[1]
    assert stat.S_IMODE(login.stat().st_mode) == 0o600
    assert shell("token", "ca").stdout == secure.ca
    secure.admin.create_token("member", user="eve")
    assert [each["name"] for each in shell.json("token", "list")] == ["ada"]
    shell("token", "revoke", "--user", "eve", code=2)
    assert not any(made.token[:48].encode() in file.read_bytes() for file in secure.state.path.glob("*.*"))

    shell("token", "revoke", made.credential.id)
    assert "has been revoked" in shell("jobs", code=2).stderr
    shell("logout")
    assert "no fleet is up" in shell("jobs", code=1).stderr


def test_rays_own_command_works_over_tls_with_a_members_token(secure):
    secure.join("node")
    secure.admin.drain("node")
    shell, ada = secure.shell, secure.variables("member", "ada")
    shell.write({"ca.pem": shell("token", "ca", env=ada).stdout})
    env = shell.env | shell.json("ray", "env", env=ada)

    def ray_job(*arguments):
        command = [SCRIPTS / "ray", "job", arguments[0], "--verify", "ca.pem", *arguments[1:]]
        return subprocess.run(command, env=env, cwd=shell.cwd, check=True, capture_output=True, text=True).stdout

    ray_job("submit", "--no-wait", "--submission-id", "hers", "--working-dir", ".", "--", "true")
    [job] = secure.admin.jobs()
    assert secure.admin.cancel(job).user == "ada"
    assert "[cancelled]" in ray_job("logs", "--follow", "hers")


def test_member_sees_that_anothers_job_exists_and_nothing_of_its_output_and_all_is_audited(shell):
    shell.up("--simulate", "1x2")
    ada, eve = as_user(shell, "ada"), as_user(shell, "eve")
    shell("run", "--name", "train", "sh", "-c", "echo hers | tr a-z A-Z; exit 3", code=3, **ada)
    hers = shell.json("status", "train", **eve)
    assert (hers["user"], hers["exit_code"], "HERS" in json.dumps(hers)) == ("ada", 3, False)
    assert "HERS" in shell("status", "train").stdout
    assert "is ada's, and you are eve" in shell("logs", "train", code=2, **eve).stderr
    shell("run", "--name", "train", "echo", "mine", **eve)
    assert (shell("logs", "train", **ada).stdout, shell("logs", "train", **eve).stdout) == ("HERS\n", "mine\n")

    lines = (shell.home / "state/local/coordinator/audit.log").read_text().splitlines()
    entries = [(e["user"], e["action"], e["outcome"][:6]) for e in map(json.loads, lines) if e.get("job") == hers["id"]]
    assert entries[0] == ("ada", "SubmitJob", "ok")
    assert ("eve", "ReadLogs", "denied") in entries


def test_revoked_user_stops_following_and_their_job_runs_on(shell, tmp_path):
    shell.up("--simulate", "1x1")
    program = f"print('before')\n{wait_for(tmp_path / 'go')}print('after')"
    run = shell.start("run", "--name", "hers", "python", "-c", program, **as_user(shell, "ada"))
    assert run.stdout.readline() == "before\n"
    shell("token", "revoke", "--user", "ada")
    (tmp_path / "go").touch()
    assert finish(run, code=2).stdout == ""
    shell("wait", "hers")


def test_secret_reaches_the_worker_across_a_restart_and_lies_nowhere_in_the_clear(shell, tmp_path):
    daemons = shell.up("--simulate", "1x1")
    shell("drain", "sim-0")
    program = f"import os; print(os.environ['KEY'][::-1])\n{wait_for(tmp_path / 'go')}"
    job = shell.submit("--secret", "KEY", "python", "-c", program, env={"KEY": CANARY})
    kill(daemons["coordinator"])
    fleet = shell.json("local", "up")
    shell("resume", "sim-0")
    assert shell.wait_for_output(job, "\n") == CANARY[::-1] + "\n"

    shell("backup", shell.home)
    texts = [shell("status", job, "--json").stdout.encode()]
    texts += [urllib.request.urlopen(each["metrics"]).read() for each in (fleet["coordinator"], *fleet["agents"])]
    texts += [file.read_bytes() for file in shell.home.rglob("*") if file.is_file() and not file.is_symlink()]
    texts += [" ".join(process.info["cmdline"] or ()).encode() for process in psutil.process_iter(["cmdline"])]
    assert not any(CANARY.encode() in text for text in texts)


def test_user_is_held_to_the_limits_on_jobs_and_requests_and_others_are_not_affected(shell):
    shell.configure("[coordinator]\nmax_request_rate = 2\nmax_jobs_per_user = 50")
    shell.up("--simulate", "1x1", env={"NODEAGENT_COORDINATOR__MAX_JOBS_PER_USER": "1"})
    ada, eve = as_user(shell, "ada"), as_user(shell, "eve")
    shell.submit("sleep", "inf", **eve)
    assert "which is the fleet's limit" in shell("submit", "true", code=2, **eve).stderr

    address, token = eve["env"].values()
    with Target(address, token).channel() as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)

        def flood():
            for _ in range(10_000):
                stub.HasSnapshot(coordinator_pb2.HasSnapshotRequest(), metadata=bearer(token))

        with pytest.raises(grpc.RpcError, match="eve is over the limit of 2 requests a second"):
            flood()
    shell.submit("true", **ada)
    shell("jobs", **eve)  # The client waits its turn.


def test_job_that_is_too_large_to_tell_of_is_refused(fleet):
    with fleet.client() as client:
        with pytest.raises(RefusedError, match="over the limit of 64 KiB"):
            client.submit(["true"], output="x/" * 40_000, in_place=True, cwd=fleet.cwd)
        with pytest.raises(RefusedError, match="at most 65536 workers"):
            client.submit(["true"], nodes=1000, procs_per_node=256, cwd=fleet.cwd)


def test_mistyped_override_names_the_variable_and_the_right_key(shell):
    error = shell("coordinator", code=2, env={"NODEAGENT_COORDINATOR__OUTPUT_ROT": "/data"}).stderr
    assert "the variable NODEAGENT_COORDINATOR__OUTPUT_ROT is not a setting\n  try: output_root" in error


def test_database_on_nfs_is_refused(tmp_path, monkeypatch):
    """The mount table is a stand-in."""
    mounts = f"/dev/vda / ext4 rw 0 0\nfiler:/home {tmp_path} nfs4 rw 0 0\n"
    monkeypatch.setattr(Path, "read_text", lambda path, **options: mounts)
    with pytest.raises(RefusedError, match="is on a network filesystem"):
        asyncio.run(main.run(CoordinatorConfig(), StateDir(tmp_path / "state"), None, None))
    assert not (tmp_path / "state").exists()
