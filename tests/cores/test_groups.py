"""What the coordinator makes of a job of several groups, on a placement that is given."""

from dataclasses import replace

import pytest

from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import Node, NodeRecord
from nodeagent.coordinator.orders import FleetSettings, order_for
from nodeagent.model import codec
from nodeagent.model.attempt import MAX_ENDPOINTS, Bundle, Endpoint, Goal, GroupAddress, Phase, WorkerReport
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from nodeagent.model.status import Failure

TRAINER = GroupSpec(("train",), Shape(gpus=0), name="trainer")
SERVER = GroupSpec(("serve",), Shape(gpus=0), name="server", service=True)
CRASH = Failure("b", "rank 1 of server exited with code 3", "worker_failed", rank=2, exit_code=3)


def placed(groups=(TRAINER, SERVER), servers=2):
    """The trainer is on node a, and the servers are on b."""
    job = Job("job", "request", "me", JobSpec("job", groups, Code(in_place="/code"), env={"A": "job's"}), 0)
    bundles = (Bundle(0, "a", (), (), 1, 1, 0, 1), Bundle(1, "b", (), (), 1, 1, 1, servers, group=1))
    job.start(Attempt("attempt", 1, bundles[: len(groups)], "10.0.0.1"))
    return job


def hears(job, node, **changes):
    report = replace(job.attempt.report_of(node), **changes)
    if job.attempt.is_news(node, report):
        job.observe(node, report, now=1)
    job.advance({}, now=1)


def prepared(job, node, address):
    [bundle] = job.attempt.nodes[node]
    endpoints = [Endpoint(r, address, 2000 + r, 9000 if r == bundle.first_rank else None) for r in bundle.ranks]
    hears(job, node, phase=Phase.PREPARED, endpoints=tuple(endpoints))


def order(job, node):
    host = Inventory(node, "", 1, 1)
    return order_for(job, Node(NodeRecord(host), Observed(host)), FleetSettings(), {})


def restarted(job):
    return codec.loads(Job, codec.dumps(job))


def running():
    job = placed()
    for node in "ab":
        prepared(job, node, "10.0.0.1")
    for node, [bundle] in job.attempt.nodes.items():
        hears(job, node, phase=Phase.RUNNING, workers=tuple(WorkerReport(rank, 100) for rank in bundle.ranks))
    return job


def test_addresses_survive_restarts_between_prepare_and_run_and_are_sent_until_the_workers_start():
    prepared(job := placed(), "a", "10.0.0.1")
    prepared(job := restarted(job), "b", "fd00::2")
    job = restarted(job)
    assert order(job, "a").goal is Goal.RUN
    assert order(job, "a").addresses == (
        GroupAddress("10.0.0.1", 2000, 9000, "10.0.0.1:2000"),
        GroupAddress("fd00::2", 2001, 9000, "[fd00::2]:2001,[fd00::2]:2002"),
    )
    hears(job, "a", phase=Phase.RUNNING)
    assert (len(order(job, "a").addresses), len(order(job, "b").addresses)) == (0, 2)


@pytest.mark.parametrize(("servers", "listed"), [(MAX_ENDPOINTS, MAX_ENDPOINTS), (MAX_ENDPOINTS + 1, 0)])
def test_group_over_the_limit_is_known_by_its_first_worker_alone(servers, listed):
    job = placed(servers=servers)
    for node in "ab":
        prepared(job, node, "10.0.0.1")
    found = order(job, "a").addresses[1]
    assert (found.port, found.endpoints.count(":")) == (2001, listed)


def test_each_groups_resolution_is_passed_on_and_the_first_word_stands():
    job = placed()
    hears(job, "b", resolution="\nserver's")
    hears(job, "a", resolution="trainer's")
    hears(job, "b", resolution="\nanother")
    assert order(restarted(job), "a").resolution == "trainer's\nserver's"


def test_service_that_crashes_after_the_work_is_done_does_not_fail_the_job():
    job = running()
    hears(job, "a", phase=Phase.ENDED, workers=(WorkerReport(0, 100, 0),), finished=True)
    assert order(job, "b").goal is Goal.STOP
    hears(job, "b", phase=Phase.ENDED, failure=CRASH)
    assert (job.state, job.exit_code, job.failure) == ("succeeded", 0, None)


def test_service_that_crashes_first_fails_the_job_though_the_trainer_then_exits_with_0():
    job = running()
    hears(job, "b", phase=Phase.ENDED, failure=CRASH)
    hears(job, "a", phase=Phase.ENDED, workers=(WorkerReport(0, 100, 0),), finished=True)
    assert (job.state, job.exit_code, job.failure.group, job.failure.rank) == ("failed", 3, "server", 1)


def test_trainer_that_exits_with_0_only_because_it_was_stopped_has_not_finished():
    job = running()
    timed_out = Failure("a", "the time limit ran out", "time_limit")
    hears(job, "a", phase=Phase.ENDED, workers=(WorkerReport(0, 100, 0),), failure=timed_out)
    assert job.outcome == "failed"


def test_only_groups_variables_reach_an_agent_that_knows_only_the_jobs():
    job = placed((replace(TRAINER, env={"A": "group's"}),))
    assert order(job, "a").launch.spec.env == {"A": "group's"}
