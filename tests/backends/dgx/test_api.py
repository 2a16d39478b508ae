"""The control plane at its worst: tokens that expire, pages, refusals, lost answers and careless error messages."""

import json
import logging
import re
from types import SimpleNamespace

import pytest

from nodeagent import JobState, RayJob
from nodeagent.backends.dgx import api
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import DeniedError, RefusedError, UnavailableError, UnknownCallerError
from tests.backends.dgx.tenant import CLIENT_SECRET, CLUSTER_ID, KINDS, PROJECT, Fault, Refusal

CREATE, LIST, TOKEN = "POST /api/v1/workloads/distributed$", "GET /api/v1/workloads$", "POST /api/v2/token"


@pytest.fixture
def idle(world, tenant):
    """An executor whose workloads get no pods."""
    tenant.unschedulable = {"distributed"}
    return world.inside()


@pytest.fixture
def clock(monkeypatch):
    """The client's own, which moves only when it sleeps."""
    pauses = []
    now = {"time": lambda: sum(pauses), "monotonic": lambda: sum(pauses)}
    monkeypatch.setattr(api, "time", fake := SimpleNamespace(**now, sleep=pauses.append, pauses=pauses))
    return fake


def test_token_is_kept_and_then_renewed_before_it_expires(idle, tenant, clock):
    grants = []
    for pause in (0, 1800, 1700, 0):
        clock.sleep(pause)
        idle.list_all()
        grants.append(tenant.count(TOKEN))
    assert grants == [1, 1, 2, 2]


def test_token_that_expired_early_is_replaced_and_the_request_repeated(idle, tenant):
    RayJob("j", idle).start("true")
    tenant.expire_tokens()
    assert RayJob("j", idle).status().state is JobState.QUEUED
    assert tenant.count(TOKEN) == 2


def test_tenant_without_the_new_token_route_is_asked_on_the_old_one(idle, tenant):
    tenant.faults.append(Fault(TOKEN, 404))
    assert (idle.list_all(), tenant.count("/api/v1/token")) == ([], 1)


def test_wrong_secret_is_refused_at_once_and_not_repeated(world, tenant):
    with pytest.raises(UnknownCallerError, match="check base_url, client_id and client_secret") as caught:
        world.executor(client_secret="wr0ng/one").list_all()
    assert "invalid credentials" in str(caught.value)
    assert ("wr0ng" in str(caught.value), tenant.requests) == (False, [TOKEN])


@pytest.mark.parametrize(
    ("status", "error", "tries"), [(400, RefusedError, 1), (401, UnknownCallerError, 2), (403, DeniedError, 1)]
)
def test_refusal_is_not_retried_and_gives_the_servers_reason(idle, tenant, status, error, tries):
    tenant.faults.append(Fault(CREATE, status, times=99, message="the policy forbids it"))
    with pytest.raises(error, match=f"{status}: the policy forbids it"):
        RayJob("j", idle).start("true")
    assert tenant.count(CREATE) == tries


def test_project_and_workloads_are_found_on_later_pages(idle, tenant):
    tenant.page_size, tenant.ignores_filters = 2, True
    tenant.projects[:0] = [{"name": f"{PROJECT}-{id}", "id": str(id), "clusterId": CLUSTER_ID} for id in range(5)]
    for name in "abcde":
        RayJob(name, idle).start("true")
    assert [status.name for status in idle.list_all()] == list("abcde")
    assert RayJob("e", idle).status().id == tenant.named("na-job-e").id


def test_workload_is_listed_whatever_the_tenant_calls_its_type(idle, monkeypatch):
    monkeypatch.setitem(KINDS, "distributed", (KINDS["distributed"][0], "runai-job"))
    RayJob("j", idle).start("true")
    assert [status.name for status in idle.list_all()] == ["j"]


def test_project_that_is_unknown_or_on_two_clusters_is_refused(world, tenant):
    with pytest.raises(RefusedError, match="sees no project named reserach"):
        world.executor(project_name="reserach").list_all()
    tenant.projects.append({"name": PROJECT, "id": "1", "clusterId": "another"})
    with pytest.raises(RefusedError, match="2 clusters have a project named research"):
        world.executor().list_all()


@pytest.mark.parametrize("request_line", [TOKEN, LIST])
def test_throttling_server_errors_and_cut_connections_are_outlasted(idle, tenant, clock, request_line):
    tenant.faults += [Fault(request_line, 429, retry_after="7")]
    tenant.faults += [Fault(request_line, status) for status in (429, 500, 502, 503, 504, None)]
    assert idle.list_all() == []
    assert (len(clock.pauses), clock.pauses[0]) == (7, 7)


def test_pauses_grow_to_a_limit_and_end_with_the_retry_time(world, tenant, clock):
    tenant.faults.append(Fault(LIST, 503, times=99, message="upgrading"))
    with pytest.raises(UnavailableError, match="503: upgrading"):
        world.executor(poll_interval=3, retry_time=200).list_all()
    most = [min(0.5 * 2**turn, 30) for turn in range(len(clock.pauses))]
    assert all(limit / 2 <= pause <= limit for pause, limit in zip(clock.pauses, most, strict=True))
    assert 170 <= sum(clock.pauses) <= 200


def test_server_that_never_answers_is_given_up_on(world, tenant):
    tenant.faults.append(Fault(TOKEN, 200, times=99, delay=600))
    with pytest.raises(UnavailableError, match=r"cannot reach Run:ai at 127.0.0.1:\d+: timed out"):
        world.executor(request_timeout=0.2, retry_time=0.5).list_all()


def test_address_of_something_else_is_refused(world, tenant):
    tenant.faults.append(Fault(TOKEN, 200))
    with pytest.raises(RefusedError, match="gave no token"):
        world.executor().list_all()


@pytest.mark.parametrize(
    ("fault", "listings_behind", "posts"),
    [
        ({"status": 503}, 0, 2),
        ({"status": 504, "after_acting": True}, 0, 1),
        ({"status": None, "after_acting": True}, 0, 1),
        ({"status": None, "after_acting": True}, 2, 3),
    ],
)
def test_retried_request_makes_one_workload(idle, tenant, fault, listings_behind, posts):
    tenant.faults.append(Fault(CREATE, **fault))
    tenant.listings_behind = listings_behind
    started = RayJob("j", idle).start("true")
    assert ([workload.id for workload in tenant.created], tenant.count(CREATE)) == ([started.id], posts)


def test_namesake_that_somebody_else_has_just_made_is_not_taken_for_ours(idle, tenant):
    theirs = RayJob("j", idle).start("true")
    tenant.listings_behind = 2
    with pytest.raises(RefusedError, match="a job named j already exists"):
        RayJob("j", idle).start("true")
    assert (list(tenant.workloads), tenant.count(CREATE)) == ([theirs.id], 2)


@pytest.mark.parametrize(
    ("state", "phases"),
    [
        (JobState.QUEUED, "Creating Pending Resuming Degraded Unknown Updating"),
        (JobState.PREPARING, "Initializing"),
        (JobState.STOPPING, "Stopping Deleting Terminating"),
        (JobState.CANCELLED, "Stopped"),
        (JobState.SUCCEEDED, "Completed"),
        (JobState.FAILED, "Failed"),
    ],
)
def test_phase_of_a_workload_with_no_pods_decides_its_state(idle, tenant, state, phases):
    (job := RayJob("j", idle)).start("true")
    for phase in phases.split():
        tenant.named("na-job-j").shown = phase
        assert job.status().state is state


@pytest.mark.parametrize("quoting", [json.dumps, lambda body: json.dumps(body, ensure_ascii=False)])
def test_server_that_quotes_a_request_gets_no_secret_into_errors_or_logs(world, tenant, caplog, quoting):
    caplog.set_level(logging.DEBUG)
    statuses = iter([503, 400])

    def refuse(body):
        values = [each.get("value") for each in body["spec"]["environmentVariables"]]
        raise Refusal(next(statuses), quoting([*tenant.tokens, CLIENT_SECRET, *values]))

    tenant.admit = refuse
    executor = world.inside(env_vars={"HF_TOKEN": "hunter1-hunter1"})
    with pytest.raises(RefusedError, match="400") as caught:
        executor.start(Work(Kind.JOB, "j", "true", secrets={"KEY": 'hunter2$"é\n'}))
    assert "trying again" in caplog.text
    for text in (str(caught.value), caplog.text, repr(executor)):
        assert not re.search(r"hunter|s3cret|[0-9a-f]{32}", text)


def test_whole_run_leaves_no_secret_in_any_log_argument_or_file(world, tenant, caplog):
    caplog.set_level(logging.DEBUG)
    executor = world.executor(nodes=2)
    executor.start(Work(Kind.JOB, "j", "echo ${#KEY}", secrets={"KEY": "hunter2"}))
    assert RayJob("j", executor).logs(follow=True) == "7\n"
    pods = tenant.named("na-job-j").pods
    seen = [caplog.text, repr(executor.list_all()), *(pod.log for pod in pods)]
    seen += [workload.body["spec"]["args"] for workload in tenant.created]
    seen += [path.read_text() for path in world.pvc.rglob("*") if path.is_file()]
    secrets = ["hunter2", "s3cret", executor.token(Kind.JOB, "j"), *tenant.tokens]
    assert [secret for secret in secrets if secret in "".join(seen)] == []
