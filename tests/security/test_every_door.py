"""Every RPC and every route, tried with no credential, a revoked one and another user's.

The doors are found from the protos and from the server's own routes, so a new one fails here until it is listed.
"""

import json
import ssl
import urllib.error
import urllib.request
from base64 import b64encode
from types import SimpleNamespace

import grpc
import pytest

from nodeagent.coordinator import metrics
from nodeagent.coordinator.ray_jobs.api import RayJobs
from nodeagent.coordinator.web.routes import Page
from nodeagent.wire.channel import Target, bearer
from nodeagent.wire.v1 import control_pb2, coordinator_pb2
from tests.support.secure import SecureFleet

Code = grpc.StatusCode
USERS = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"]
AGENTS = control_pb2.DESCRIPTOR.services_by_name["Control"]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"

# What a member may call, with another's job named wherever there is a place for one. All else must be denied.
FOR_MEMBERS = {
    *("GetFleet", "CheckJob", "HasSnapshot", "UploadSnapshot", "SubmitJob", "GetJob", "WatchJob", "ListJobs"),
    *("ListNodes", "ListGpus", "ListVenvs", "PruneVenvs", "PrefetchVenvs", "ListCredentials", "RevokeCredentials"),
    *("WatchFleet", "GetUsage", "GET /api/version", "GET /api/jobs/", "POST /api/jobs/"),
    *("GET /api/packages/gcs/{name}", "PUT /api/packages/gcs/{name}"),
    *("GET /web/", "GET /web/{name}", "GET /web/api/fleet", "GET /web/api/timeline", "GET /web/api/ended"),
    "GET /web/api/jobs/{id}",
}
OPEN = {"GET /metrics"}


@pytest.fixture(scope="module")
def doors(closed_world, tmp_path_factory):
    """A fleet in which ada has a job in the queue, and tokens by kind."""
    fleet = SecureFleet(tmp_path_factory.mktemp("doors"))
    fleet.join("node")
    fleet.admin.drain("node")
    tokens = {name: fleet.admin.create_token("member", user=name).token for name in ("ada", "eve", "revoked")}
    tokens |= {role: fleet.admin.create_token(role).token for role in ("join", "monitor")} | {"none": ""}
    fleet.admin.revoke(user="revoked")
    assert (
        request(fleet, "POST", "/api/jobs/", tokens["ada"], b'{"entrypoint": "true", "submission_id": "hers"}') == 200
    )
    [job] = fleet.admin.jobs()
    yield SimpleNamespace(fleet=fleet, tokens=tokens, job=job)
    assert fleet.admin.status(job).state == "queued"
    fleet.close()


def request(fleet, method, path, token, body=None, headers=None):
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
    asking = urllib.request.Request(fleet.endpoints.url + path, body, headers, method=method)
    try:
        with urllib.request.urlopen(asking, context=ssl.create_default_context(cadata=fleet.ca)) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def code_of(target, path, message=b""):
    with target.channel() as channel:
        call = channel.stream_stream(path)(iter([message]), metadata=bearer(target.token) if target.token else ())
        try:
            next(call, None)
        except grpc.RpcError:
            return call.code()
        return Code.OK


@pytest.mark.parametrize("method", list(USERS.methods), ids=lambda method: method.name)
def test_rpc_for_users(doors, method):
    names_a_job = "job" in method.input_type.fields_by_name
    message = method.input_type._concrete_class(**{"job": doors.job.id} if names_a_job else {}).SerializeToString()

    def answer(kind):
        target = Target(doors.fleet.endpoints.grpc, doors.tokens[kind], doors.fleet.ca)
        return code_of(target, f"/{USERS.full_name}/{method.name}", message)

    assert answer("none") is answer("revoked") is Code.UNAUTHENTICATED
    assert answer("monitor") is Code.PERMISSION_DENIED
    assert (answer("join") is not Code.PERMISSION_DENIED) == (method.name == "JoinNode")
    assert (answer("eve") is not Code.PERMISSION_DENIED) == (method.name in FOR_MEMBERS)


def test_every_route(doors, tmp_path):
    stand_in = SimpleNamespace(snapshots=SimpleNamespace(max_bytes=1), on_job_saved=[], core=SimpleNamespace(jobs={}))
    routes = [*metrics.routes(stand_in), *RayJobs(stand_in, None, tmp_path, {}).routes(), *Page(None, None).routes()]
    assert len(routes) > 10
    for route in routes:
        name, path = f"{route.method} {route.path}", route.path.format(id=doors.job.id, name="a.zip")
        status = {
            kind: request(doors.fleet, route.method, path, doors.tokens[kind]) for kind in doors.tokens if kind != "ada"
        }
        let_in = {kind for kind in status if status[kind] not in (401, 403)}
        expected = {"eve"} if name in FOR_MEMBERS else {"monitor"} if name == "GET /discovery" else set()
        assert let_in == (set(status) if name in OPEN else expected), name
    assert request(doors.fleet, "GET", "/api/jobs/hers", doors.tokens["ada"]) == 200
    assert request(doors.fleet, "GET", "/no/such/route", "") == 401


def test_token_that_a_browser_holds_as_a_password_is_of_no_use_to_other_sites(doors):
    def status(method, path, password=doors.tokens["ada"], **headers):
        headers["Authorization"] = f"Basic {b64encode(f'anyone:{password}'.encode()).decode()}"
        return request(doors.fleet, method, path, "", headers=headers)

    from_the_page, job = {"X-Nodeagent": "page"}, f"/web/api/jobs/{doors.job.id}"
    assert status("GET", "/web/") == status("GET", f"{job}/logs", **from_the_page) == 200
    assert status("GET", "/web/", doors.tokens["revoked"]) == 401
    assert status("POST", f"{job}/cancel") == status("POST", f"{job.replace('api', '%61pi')}/cancel") == 403
    assert status("POST", "/api/jobs/hers/stop", **from_the_page) == 403
    assert request(doors.fleet, "GET", "/web/", "", headers={"Authorization": "Basic \xff="}) == 401


def test_rpcs_for_agents_need_a_certificate_that_has_not_been_revoked(doors):
    fleet, tls = doors.fleet, doors.fleet.enrol("gone").tls
    revoked = Target(
        fleet.endpoints.agents, "", fleet.ca, (tls / "node.key").read_text(), (tls / "node.pem").read_text()
    )
    assert code_of(revoked, f"/{AGENTS.full_name}/RenewCertificate") is Code.OK
    fleet.admin.revoke(node="gone")
    an_admin = Target(fleet.endpoints.agents, fleet.state.secret("token"), fleet.ca)
    for path in [*(f"/{AGENTS.full_name}/{method.name}" for method in AGENTS.methods), REFLECTION]:
        assert code_of(revoked, path) is Code.UNAUTHENTICATED
        assert code_of(an_admin, path) is Code.UNAVAILABLE  # The handshake itself fails.


def test_index_password_of_a_ray_submission_is_not_kept_with_its_request(doors):
    wanted = {"entrypoint": "true", "runtime_env": {"env_vars": {"UV_INDEX_OURS_PASSWORD": "canary-51b7"}}}
    assert request(doors.fleet, "POST", "/api/jobs/", doors.tokens["ada"], json.dumps(wanted).encode()) == 200
    assert not any(b"canary-51b7" in file.read_bytes() for file in doors.fleet.state.path.glob("fleet.db*"))


def test_nothing_is_served_in_the_clear(doors):
    assert code_of(Target(doors.fleet.endpoints.grpc, doors.tokens["ada"]), REFLECTION) is Code.UNAVAILABLE
    with pytest.raises(OSError, match=r"closed connection|reset"):
        urllib.request.urlopen(doors.fleet.endpoints.url.replace("https:", "http:") + "/healthz")
