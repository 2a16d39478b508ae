"""Joining, and what a node's certificate does and does not allow."""

import os
import ssl
import urllib.request

import grpc
import pytest

from nodeagent import RefusedError
from nodeagent.client.enrol import enrol
from nodeagent.statedir import StateDir
from nodeagent.wire.channel import Target
from nodeagent.wire.v1 import control_pb2, control_pb2_grpc
from tests.support.secure import SecureFleet
from tests.support.shell import finish
from tests.support.waiting import until


def test_join_token_expires_pins_the_ca_and_cannot_take_over_a_node(secure, tmp_path):
    brief, made = secure.admin.create_token("join", expires="1s"), secure.admin.create_token("join")
    assert made.credential.expires_at - made.credential.created_at == pytest.approx(3600)
    first, second = StateDir(tmp_path / "first"), StateDir(tmp_path / "second")
    for _ in range(2):
        assert enrol(made.address, made.token, "gpu-1", first) == secure.endpoints.agents
    with pytest.raises(RefusedError, match="another host has already joined as gpu-1"):
        enrol(made.address, made.token, "gpu-1", second)
    with pytest.raises(RefusedError, match="this host has already joined as gpu-1"):
        enrol(made.address, made.token, "gpu-2", first)
    with pytest.raises(RefusedError, match="cut short"):
        enrol(made.address, made.token[:-1], "gpu-2", second)
    until(lambda: brief.credential not in secure.admin.credentials())
    with pytest.raises(RefusedError, match="has expired"):
        enrol(brief.address, brief.token, "gpu-2", second)

    impostor = SecureFleet(tmp_path / "impostor")
    try:
        with pytest.raises(RefusedError, match="is not of the fleet that made this token"):
            enrol(impostor.endpoints.grpc, made.token, "gpu-2", second)
    finally:
        impostor.close()
    assert [each.name for each in secure.admin.credentials() if each.role == "node"] == ["gpu-1"]


def test_node_cannot_speak_for_another_nor_fetch_code_that_it_was_not_given(secure):
    secure.join("honest")
    secure.admin.drain("honest")
    secure.admin.submit(["true"], cwd=secure.shell.write({"train.py": ""}))
    [snapshot] = (secure.state.path / "snapshots").iterdir()
    state = secure.enrol("liar")
    finish(secure.start_agent("unclaimed", state=state), code=2)
    assert "liar cannot speak for unclaimed" in (secure.folder / "unclaimed.log").read_text()
    assert [node.name for node in secure.admin.nodes()] == ["honest"]

    pems = ((state.tls / name).read_text() for name in ("ca.pem", "node.key", "node.pem"))
    with Target(secure.endpoints.agents, "", *pems).channel() as channel:
        call = control_pb2_grpc.ControlStub(channel).DownloadSnapshot(
            control_pb2.DownloadSnapshotRequest(digest=snapshot.name)
        )
        assert call.code() is grpc.StatusCode.PERMISSION_DENIED


def test_certificate_renews_by_itself_serves_metrics_and_when_revoked_cuts_its_node_off(secure):
    state = secure.enrol("gpu-1")
    certificate = state.tls / "node.pem"
    before = certificate.read_text()
    os.utime(certificate, (0, 0))
    secure.join("gpu-1", state=state, env={"NODEAGENT_AGENT__LABELS": '{ rack = "b2" }'})
    until(lambda: certificate.read_text() != before)
    assert secure.admin.nodes()[0].labels == {"rack": "b2"}

    context = ssl.create_default_context(cadata=secure.ca)
    context.check_hostname = False
    assert b"nodeagent_gpu_info" in urllib.request.urlopen(state.endpoints().metrics, context=context).read()

    secure.coordinator.kill()
    secure.coordinator.wait()
    secure.start_coordinator()
    until(lambda: secure.admin.nodes()[0].state == "ready")
    secure.admin.revoke(node="gpu-1")
    assert secure.admin.nodes()[0].state == "unreachable"
    until(lambda: "certificate has been revoked" in (secure.folder / "gpu-1.log").read_text())
    stolen = Target(secure.endpoints.agents, "", secure.ca, (state.tls / "node.key").read_text(), before)
    secure.enrol("gpu-1")
    with stolen.channel() as channel, pytest.raises(grpc.RpcError, match="has been revoked"):
        control_pb2_grpc.ControlStub(channel).RenewCertificate(control_pb2.RenewCertificateRequest())
    until(lambda: secure.admin.nodes()[0].state == "ready")


def test_coordinator_that_has_had_tls_does_not_start_without_it(secure):
    secure.coordinator.kill()
    secure.coordinator.wait()
    assert "is of a fleet with TLS" in secure.shell("coordinator", "--state-dir", secure.state.path, code=2).stderr
    secure.start_coordinator()
