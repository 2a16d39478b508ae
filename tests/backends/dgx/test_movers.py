"""Files on their way to the PVC, and the workspaces that carry them."""

import base64
import random
import re
import signal
import subprocess
import threading
from contextlib import closing

import pytest

from nodeagent import RayJob, RefusedError
from nodeagent.errors import UnavailableError
from tests.backends.dgx.tenant import Fault, Refusal
from tests.support.shell import Shell
from tests.support.waiting import until

CREATE = "POST /api/v1/workloads/workspaces$"
SCRIPT = "#!/bin/sh\necho 'it'\\''s' \"$1\" é\n"
LONG_SCRIPT = f"{SCRIPT}# {base64.b64encode(random.Random(0).randbytes(15_000)).decode()}\n"


def all_deleted(tenant):
    assert tenant.created
    assert all(f"DELETE /api/v1/workloads/workspaces/{each.id}" in tenant.requests for each in tenant.created)
    return until(lambda: not tenant.workloads)


@pytest.mark.parametrize(("script", "workspaces"), [(SCRIPT, 1), (LONG_SCRIPT, 3 + 1)], ids=["tarball", "chunks"])
def test_script_arrives_whole_and_runs_beside_what_was_there(world, tenant, script, workspaces):
    folder = world.pvc / "it's $(a) folder"
    folder.mkdir()
    for name in ("run me.sh", "neighbour"):
        (folder / name).write_text("old")
    world.executor().deploy_script_to_pvc(script, f"{world.mount}/{folder.name}/run me.sh")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"run me.sh": script, "neighbour": "old"}
    assert subprocess.check_output([folder / "run me.sh", "an"], text=True) == "it's an é\n"
    assert (len(tenant.created), all_deleted(tenant)) == (workspaces, True)


def test_script_deployed_from_inside_needs_no_request(world, tenant):
    world.inside().deploy_script_to_pvc(SCRIPT, f"{world.pvc}/bin/run.sh")
    assert (subprocess.check_output([world.pvc / "bin/run.sh", "in"], text=True), tenant.requests) == (
        "it's in é\n",
        [],
    )


@pytest.mark.parametrize("path", ["run.sh", "/elsewhere/run.sh", "{}/../run.sh", "{}"])
def test_script_that_would_not_land_on_the_pvc_is_refused(world, tenant, path):
    with pytest.raises(RefusedError, match="is not on a writable, lasting PVC"):
        world.executor().deploy_script_to_pvc(SCRIPT, path.format(world.mount))
    assert tenant.requests == []


def test_script_with_no_destination_is_refused(world):
    with pytest.raises(RefusedError, match="dest_path must be a path on a PVC, not NoneType"):
        world.executor().deploy_script_to_pvc(SCRIPT, None)


def test_small_job_needs_one_round_of_workspaces(world, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text("print(1)")
    (code / "requirements.txt").write_text("ray[default]")
    plan = RayJob("j", world.executor()).start("python train.py", code, "env_vars: {A: b}", ["true"], dryrun=True)
    *movers, _ = (request["body"]["spec"]["args"] for request in plan)
    assert ["base64 -d" in args and "tar -x" in args for args in movers] == [True] * 3


def test_large_working_directory_arrives_in_chunks_within_the_limit(world, tenant, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "data.bin").write_bytes(data := random.Random(0).randbytes(20_000))
    (code / "link").symlink_to("data.bin")
    tenant.unschedulable = {"distributed"}
    RayJob("j", world.executor(max_args_chars=5000)).start("true", code)
    [link] = world.pvc.glob("nodeagent/j/*/code/link")
    assert (link.is_symlink(), link.read_bytes(), list(world.pvc.rglob(".upload*"))) == (True, data, [])
    assert 4500 < max(len(workload.body["spec"]["args"]) for workload in tenant.created) <= 5000


def test_upload_past_the_limit_is_refused_before_anything_is_made(world, tenant, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "data.bin").write_bytes(random.Random(0).randbytes(300_000))
    with pytest.raises(RefusedError, match="at most 262,500 can be sent"):
        RayJob("j", world.executor(max_args_chars=1000)).start("true", code)
    assert tenant.created == []


@pytest.mark.parametrize("script", [SCRIPT, LONG_SCRIPT], ids=["tarball", "chunks"])
def test_damaged_data_fails_the_checksum_and_is_not_unpacked(world, tenant, script):
    def damage(body):  # The time in gzip's header, which nothing else would notice.
        body["spec"]["args"] = re.sub("echo H4sIAAAA", "echo H4sIAAAB", body["spec"]["args"])

    tenant.admit = damage
    with pytest.raises(UnavailableError, match=r"(?s)has failed.*checksum did NOT match"):
        world.executor().deploy_script_to_pvc(script, f"{world.mount}/run.sh")
    assert ((world.pvc / "run.sh").exists(), all_deleted(tenant)) == (False, True)


def test_workspace_is_awaited_through_degraded_lost_answers_and_server_errors(world, tenant):
    def show(phase):
        return lambda: setattr(tenant.created[0], "shown", phase)

    tenant.unschedulable = {"workspaces"}
    poll = r"GET /api/v1/workloads/[-0-9a-f]+$"
    tenant.faults += [Fault(CREATE, None, after_acting=True, meanwhile=show("Degraded")), Fault("DELETE", 503)]
    threading.Thread(target=lambda: until(lambda: tenant.count(poll) > 2) and tenant.created[0].start()).start()
    world.executor().deploy_script_to_pvc(SCRIPT, f"{world.mount}/run.sh")
    assert ((world.pvc / "run.sh").read_text(), len(tenant.created), all_deleted(tenant)) == (SCRIPT, 1, True)


def test_workspace_that_never_starts_is_deleted_and_no_job_is_sent(world, tenant):
    tenant.unschedulable = {"workspaces"}
    with pytest.raises(UnavailableError, match=r"still Pending after 0\.2 s: the project is over its quota"):
        RayJob("j", world.executor(mover_timeout=0.2)).start("true")
    assert ({workload.kind for workload in tenant.created}, all_deleted(tenant)) == ({"workspaces"}, True)


def test_refusal_of_one_chunk_deletes_the_others(world, tenant):
    def admit(body):
        if len(tenant.created) == 2:
            raise Refusal(400, "too many workspaces")

    tenant.unschedulable, tenant.admit = {"workspaces"}, admit
    with pytest.raises(RefusedError, match="too many workspaces"):
        world.executor().deploy_script_to_pvc(LONG_SCRIPT, f"{world.mount}/run.sh")
    assert all_deleted(tenant)


def test_workspace_whose_id_never_came_back_is_deleted(world, tenant):
    tenant.faults.append(Fault(CREATE, 429, after_acting=True, retry_after="3600"))
    with pytest.raises(UnavailableError, match="429"):
        world.executor().deploy_script_to_pvc(SCRIPT, f"{world.mount}/run.sh")
    assert all_deleted(tenant)


def test_ctrl_c_deletes_the_workspaces(world, tenant, tmp_path):
    tenant.unschedulable = {"workspaces"}
    with closing(Shell(tmp_path / "home", tmp_path / "project")) as user:
        user.configure(world.target_toml("there"))
        process = user.start("submit", "--target", "there", "--", "true")
        until(lambda: tenant.created)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert all_deleted(tenant)
