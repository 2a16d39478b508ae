"""Submissions that never start Ray."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from nodeagent.coordinator.store import Store, Submission
from tests.ray_jobs.user import hold_every_gpu, read_until
from tests.support.shell import alive, finish, kill
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(params=["current", "older"])
def python(request):
    """The one whose Ray is the client."""
    return Path(sys.executable) if request.param == "current" else request.getfixturevalue("older_ray")


def test_server_without_the_token_shows_only_its_health(user):
    assert user.http("GET", "/healthz", headers={}).status_code == 200
    for method, path in [
        ("GET", "/api/version"),
        ("POST", "/api/jobs/"),
        ("PUT", "/api/packages/gcs/a.zip"),
        ("GET", "/x"),
    ]:
        assert user.http(method, path, headers={}).status_code == 401
        assert user.http(method, path, headers={"Authorization": "Bearer wröng"}).status_code == 403


def test_queued_job_is_explained_stopped_and_deleted_by_rays_commands(user, busy, python, tmp_path):
    user.python, name = python, tmp_path.name
    submit = user.start("submit", "--submission-id", name, "--metadata-json", {"nodes": "2"}, "--", "true")
    read_until(submit, "[queued]")
    reason = user.shell.json("status", name)["reason"]
    follow, status, listing = user.start("logs", "--follow", name), user.start("status", name), user.start("list")
    read_until(follow, reason)
    assert reason in finish(status).stdout
    assert name in finish(listing).stdout

    assert "was stopped" in user("stop", name)
    for follower in (submit, follow):
        assert "was stopped" in finish(follower).stdout
    assert "deleted successfully" in user("delete", name)
    assert user.http("GET", f"/api/jobs/{name}").status_code == 404
    assert user.shell.json("status", name)["state"] == "cancelled"


def test_python_client_gets_its_metadata_and_variables_back_and_nobody_else_does(user, busy, python):
    user.python = python
    job_id = user.run_python("""
from ray.job_submission import JobSubmissionClient
client = JobSubmissionClient()
runtime_env = {"env_vars": {"KEY": "hunter2"}}
name = client.submit_job(entrypoint="true", entrypoint_num_gpus=3, metadata={"team": "rl"}, runtime_env=runtime_env)
info = client.get_job_info(name)
assert (info.status, info.metadata, info.runtime_env) == ("PENDING", {"team": "rl"}, runtime_env), info
assert client.list_jobs()[-1] == client.get_job_info(info.job_id) == info
assert "queued" in client.get_job_logs(name)
try:
    raise SystemExit(f"deleted while queued: {client.delete_job(name)}")
except RuntimeError as error:
    assert "ray job stop" in str(error)
assert [client.stop_job(name), client.stop_job(name), client.delete_job(name)] == [True, False, True]
print(info.job_id)
""").split()[-1]
    status = user.shell.json("status", job_id)
    assert status["gpu_count"] == 3
    assert "hunter2" not in json.dumps(status) + (user.shell.home / "state/local/coordinator/daemon.log").read_text()


def test_one_id_sent_twice_at_once_makes_one_job_and_is_free_again_once_deleted(user, busy):
    body = {"entrypoint": "true", "submission_id": "twice"}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: user.http("POST", "/api/jobs/", json=body), range(2)))
    assert sorted(answer.status_code for answer in answers) == [200, 400]
    assert any("already exists" in answer.text for answer in answers)
    assert [job["name"] for job in user.shell.json("jobs")].count("twice") == 1

    first = user.details("twice")["job_id"]
    user.http("POST", "/api/jobs/twice/stop")
    user.http("DELETE", "/api/jobs/twice")
    assert user.submit(submission_id="twice")["job_id"] != first


def test_refused_submission_leaves_no_job_and_its_id_free(user, busy):
    assert "the largest" in user.refusal(submission_id="refused", entrypoint_num_gpus=8)
    assert "not been uploaded" in user.refusal(submission_id="refused", runtime_env={"working_dir": "gcs://gone.zip"})
    assert "cannot name a package" in user.refusal(runtime_env={"working_dir": "gcs://../x.zip"})
    assert user.http("POST", "/api/jobs/", data="[").status_code == 400
    assert user.submit(submission_id="refused")["status"] == "PENDING"


def test_zip_is_reused_but_a_wheel_is_asked_for_again(user):
    for name, status in [("code.zip", 200), ("demo-1.0-py3-none-any.whl", 404)]:
        user.upload(name, {"a.py": ""})
        assert user.http("GET", f"/api/packages/gcs/{name}").status_code == status


def test_job_whose_venv_cannot_be_built_fails_the_command_and_says_why(user):
    runtime_env = {"pip": ["no-such-package"]}
    said = user("submit", "--submission-id", "unbuilt", "--runtime-env-json", runtime_env, "--", "true", code=1)
    details = user.details("unbuilt")
    assert (details["status"], details["error_type"]) == ("FAILED", "RUNTIME_ENV_SETUP_FAILURE")
    assert all("no-such-package" in text for text in (said, details["message"], user.logs("unbuilt")))


def test_fleets_config_gives_the_default_shape_and_the_size_limit(own_user):
    user, _ = own_user("[defaults]\ngpus = 1\n[coordinator]\nmax_snapshot_size = '64KiB'\ndefaults = {gpus = 2}\n")
    hold_every_gpu(user.shell, nodes=1)
    assert user.shell.json("status", user.submit()["job_id"])["gpu_count"] == 2

    refusal = user.http("PUT", "/api/packages/gcs/big.zip", data=bytes(1 << 20))
    assert (refusal.status_code, "over the fleet's limit" in refusal.text) == (400, True)
    assert user.http("GET", "/api/packages/gcs/big.zip").status_code == 404


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_coordinator_that_restarts_fails_waiting_clients_and_keeps_their_jobs(own_user, older_ray, ending):
    user, pids = own_user()
    hold_every_gpu(user.shell, nodes=1)
    clients = [user.start("submit", "--submission-id", "current", "--", "true")]
    user.python = older_ray
    clients += [user.start("submit", "--submission-id", "older", "--", "true")]
    for client in clients:
        read_until(client, "[queued]")
        client.send_signal(signal.SIGSTOP)  # So that it finds the next coordinator up, and ready to say PENDING.

    os.kill(pids["coordinator"], ending)
    until(lambda: not alive(pids["coordinator"]))
    user.shell.up()
    for client in clients:
        client.send_signal(signal.SIGCONT)
        assert "closed unexpectedly" in finish(client, 1).stdout
    assert [user.details(name)["status"] for name in ("current", "older")] == ["PENDING", "PENDING"]
    assert "already exists" in user.refusal(submission_id="older")


def test_log_on_an_offline_node_is_an_error_and_not_empty(own_user):
    user, pids = own_user()
    code = user.upload("code.zip", {"setup.sh": "echo no modules here; false"})
    name = user.submit(metadata={"setup": "setup.sh"}, runtime_env={"working_dir": code})["submission_id"]
    assert user.ended(name)["status"] == "FAILED"
    assert "no modules here" in user.logs(name)

    kill(pids["sim-0"])
    response = user.http("GET", f"/api/jobs/{name}/logs")
    assert (response.status_code, "sim-0 is offline" in response.text) == (503, True)


def test_job_stopped_while_preparing_keeps_its_log_and_ends_as_stopped(user):
    code = user.upload("slow-setup.zip", {"setup.sh": "echo loading; sleep 600"})
    name = user.submit(metadata={"setup": "setup.sh"}, runtime_env={"working_dir": code})["submission_id"]
    until(lambda: "loading" in user.logs(name))
    assert user.details(name)["status"] == "PENDING"

    user.http("POST", f"/api/jobs/{name}/stop")
    assert user.ended(name)["status"] == "STOPPED"
    assert user.logs(name).startswith("loading\nnodeagent: ")


def test_submission_whose_job_was_never_saved_does_not_exist(tmp_path):
    with closing(Store(tmp_path / "fleet.db")) as store:
        for request_id in ("before the crash", "the retry"):
            store.announce_submission(Submission("nightly", request_id, "{}"))
            assert (store.submission("nightly"), store.submissions()) == (None, [])


def test_configured_port_that_is_taken_stops_a_fleet_but_not_an_embedded_run(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        shell.configure(f"[coordinator]\nhttp_listen = '{address}'\n")
        assert f"cannot listen on {address}" in shell("coordinator", code=2).stderr
        shell("run", "--simulate", "1x1", "--", "true")
    assert "loopback" in shell("coordinator", "--http-listen", "0.0.0.0:0", code=2).stderr


def test_coordinator_imports_no_http_server_until_it_needs_one():
    check = "import sys, nodeagent.coordinator.main; sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
