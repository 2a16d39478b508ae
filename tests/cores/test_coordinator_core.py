from collections import Counter
from dataclasses import replace

import pytest

from nodeagent import RefusedError
from nodeagent.coordinator import views
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.events import (
    CancelRequested,
    NodeConnected,
    NodeDisconnected,
    NodeObserved,
    NodeTimedOut,
    PlacementDue,
    SaveJob,
    SendDesired,
    StallDue,
    Started,
    Submitted,
    UpdateRequested,
)
from nodeagent.coordinator.gate import check_newcomer
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import NodeRecord
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.model import codec
from nodeagent.model.attempt import Goal, Phase, Report, WorkerReport
from nodeagent.model.gpu import Gpu
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from nodeagent.model.status import Failure
from nodeagent.model.venv import VenvKind, VenvSpec

NODES = ("a", "b")
PROJECT = VenvSpec(VenvKind.PROJECT, ".")


def inventory(name):
    gpus = tuple(Gpu(f"{name}/{index}", index, "H100", 1) for index in range(2))
    return Inventory(name, f"{name}.example", 8000, 1 << 30, gpus)


class Fleet:
    """Two nodes of two GPUs, which say what the test has them say."""

    def __init__(self):
        self.core = Core("first", FleetSettings())
        self.reports = {name: {} for name in NODES}
        for name in NODES:
            self.observe(name)

    def observe(self, node, **inventory_changes):
        observed = Observed(
            replace(inventory(node), **inventory_changes), tuple(self.reports[node].values()), "session"
        )
        connected = node in self.core.nodes and self.core.nodes[node].connected
        effects = self.core.handle((NodeObserved if connected else NodeConnected)(observed), now=1)
        return effects + self.core.handle(PlacementDue(), now=1)

    def submit(self, nodes=2, venv=VenvSpec(), **spec):  # noqa: B008
        group = GroupSpec(("python",), Shape(nodes, spread=True, gpus=2), venv)
        name = f"job{len(self.core.jobs)}"
        job = Job(name, name, "me", JobSpec(name, (group,), Code(in_place="/code"), **spec), 0)
        self.core.handle(Submitted(job, {"KEY": "canary"}), now=0)
        return job

    def report(self, attempt_id, node, **changes):
        self.reports[node][attempt_id] = replace(self.reports[node].get(attempt_id, Report(attempt_id)), **changes)
        return self.observe(node)

    def running(self, **spec):
        job = self.submit(**spec)
        for phase in (Phase.PREPARED, *([Phase.JOINED] if job.spec.ray else []), Phase.RUNNING):
            for node, [bundle] in job.attempt.nodes.items():
                workers = tuple(WorkerReport(rank, 100 + rank) for rank in bundle.ranks if phase is Phase.RUNNING)
                self.report(job.attempt.id, node, phase=phase, workers=workers, port=2000)
        assert job.state == "running"
        return job

    def ends(self, job, node, code=0, **changes):
        workers = tuple(replace(worker, exit_code=code) for worker in job.attempt.report_of(node).workers)
        return self.report(job.attempt.id, node, phase=Phase.ENDED, workers=workers, **changes)

    def restart(self):
        """No agent has connected again yet."""
        jobs = [Submitted(job) for job in self.core.jobs.values() if not job.state.ended]
        self.core = Core("second", FleetSettings(), [node.record for node in self.core.nodes.values()], jobs)
        self.core.handle(Started(), now=1)

    def reason(self, job):
        return views.summary(job, self.core).reason_code

    def goals(self):
        return {node: [order.goal for order in self.core.desired(node).orders] for node in NODES}

    def prefetch_on(self, node):
        return next(
            (order for order in self.core.desired(node).orders if order.launch and not order.launch.bundles), None
        )


@pytest.fixture
def fleet():
    fleet = Fleet()
    yield fleet
    live = [job.attempt for job in fleet.core.jobs.values() if job.attempt and not job.state.ended]
    held = Counter(uuid for attempt in live for bundle in attempt.bundles for uuid in bundle.gpu_uuids)
    assert set(held.values()) <= {1}
    assert {gpu.uuid for node in fleet.core.nodes.values() for gpu in node.gpus() if gpu.job} == set(held)


def test_gang_starts_only_once_every_node_is_prepared(fleet):
    job = fleet.submit()
    assert SaveJob(job.id) not in fleet.report(job.attempt.id, "a", phase=Phase.PREPARED, port=2000)
    assert fleet.goals() == {"a": [Goal.PREPARE], "b": [Goal.PREPARE]}
    effects = fleet.report(job.attempt.id, "b", phase=Phase.PREPARED)
    assert {SaveJob(job.id), SendDesired("a"), SendDesired("b")} <= set(effects)
    [order] = fleet.core.desired("b").orders
    assert (order.goal, order.master_address, order.master_port, order.launch) == (Goal.RUN, "a.example", 2000, None)


def test_first_nodes_resolution_reaches_the_others(fleet):
    job = fleet.submit(venv=replace(PROJECT, locked=False))
    assert SendDesired("b") in fleet.report(job.attempt.id, "a", resolution="numpy==2.0")
    assert fleet.core.desired("b").orders[0].resolution == "numpy==2.0"


def test_gang_with_a_failed_rank_stops_whole_and_blames_that_rank(fleet):
    job = fleet.running()
    fleet.report(job.attempt.id, "b", failure=Failure("b", "rank 3 exited with code 42", rank=3, exit_code=42))
    assert fleet.goals() == {"a": [Goal.STOP], "b": [Goal.STOP]}
    fleet.ends(job, "a", code=1, failure=Failure("a", "rank 0 exited with code 1", rank=0, exit_code=1))
    fleet.ends(job, "b", code=42)
    assert (job.state, job.failure.rank, job.exit_code) == ("failed", 3, 42)


def test_gpus_stay_held_until_every_node_is_clean(fleet):
    first, second = fleet.running(), fleet.submit(nodes=1)
    fleet.ends(first, "a")
    assert (first.state, second.state) == ("running", "queued")
    fleet.ends(first, "b")
    assert (first.state, second.state) == ("succeeded", "preparing")


def test_result_is_acknowledged_only_once_the_job_has_ended(fleet):
    job = fleet.running()
    fleet.ends(job, "a")
    assert fleet.core.desired("a").acknowledged == ()
    fleet.ends(job, "b")
    assert fleet.core.desired("a").acknowledged == (job.attempt.id,)


def test_node_that_declines_sends_the_job_back_to_its_place_in_the_queue(fleet):
    job, later = fleet.submit(), fleet.submit()
    attempt = job.attempt.id
    fleet.report(attempt, "a", phase=Phase.ENDED, declined="another fleet holds GPU 0")
    fleet.observe("a", locked=("a/0",))
    fleet.report(attempt, "b", phase=Phase.ENDED)
    assert (job.state, job.attempt, later.state) == ("queued", None, "queued")
    fleet.observe("a")
    assert (job.state, job.attempt.number, later.state) == ("preparing", 1, "queued")
    assert job.attempt.id != attempt


def test_cancel_of_a_queued_job_lets_the_next_one_start(fleet):
    fleet.running(nodes=1)
    large, small = fleet.submit(nodes=2), fleet.submit(nodes=1)
    assert (fleet.reason(large), fleet.reason(small)) == ("no_gpus", "reserved")
    fleet.core.handle(CancelRequested(large.id, "me"), now=2)
    assert (large.state, large.exit_code, small.state) == ("cancelled", 143, "preparing")


@pytest.mark.parametrize("node", NODES)
def test_reservation_outlasts_an_agents_restart(fleet, node):
    fleet.running(nodes=1)
    large, small = fleet.submit(nodes=2), fleet.submit(nodes=1)
    for event in (NodeDisconnected(node, "session"), PlacementDue()):
        fleet.core.handle(event, now=2)
    fleet.observe(node)
    assert (large.state, small.state) == ("queued", "queued")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_reservation_outlasts_the_coordinators_restart(fleet, order):
    fleet.running(nodes=1)
    large, small = fleet.submit(nodes=2), fleet.submit(nodes=1)
    fleet.restart()
    for node in order:
        fleet.observe(node)
    assert (large.state, small.state) == ("queued", "queued")


def test_reservation_ends_once_a_node_that_it_needs_has_timed_out(fleet):
    fleet.running(nodes=1)
    _, small = fleet.submit(nodes=2), fleet.submit(nodes=1)
    for event in (NodeDisconnected("a", "session"), NodeTimedOut("a"), PlacementDue()):
        fleet.core.handle(event, now=2)
    assert small.state == "preparing"


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_preemption_goes_on_after_the_coordinators_restart(fleet, order):
    first, second = (fleet.running(nodes=1, preemptible=True) for _ in NODES)
    urgent = fleet.submit(priority=1)
    fleet.ends(first, "a", code=143)
    fleet.restart()
    for node in order:
        fleet.observe(node)
    fleet.ends(second, "b", code=143)
    assert [job.state for job in (first, second, urgent)] == ["queued", "queued", "preparing"]


def test_preempted_job_keeps_its_retry_for_a_failure_of_its_own(fleet):
    job = fleet.running(nodes=1, preemptible=True, retries=1)
    urgent = fleet.submit(priority=1)
    crash = Failure("a", "rank 0 exited with code 1", "worker_failed", exit_code=1)
    fleet.ends(job, "a", code=1, failure=crash)
    assert (job.state, job.retry_at, urgent.state) == ("queued", None, "preparing")
    fleet.core.handle(CancelRequested(urgent.id, "me"), now=2)
    for node in NODES:
        fleet.ends(urgent, node)
    fleet.ends(job, "a", code=1, failure=crash)
    assert (job.state, len(job.past)) == ("queued", 2)


def test_raised_priority_saves_a_running_job_from_preemption(fleet):
    job = fleet.running(preemptible=True)
    fleet.core.handle(UpdateRequested(job.id, priority=1), now=2)
    fleet.submit(priority=1)
    assert job.state == "running"
    fleet.core.handle(UpdateRequested(job.id, priority=0), now=2)
    assert (job.state, job.reason.code) == ("stopping", "preempted")


def test_cancel_after_a_failure_keeps_the_failure(fleet):
    job = fleet.running(nodes=1)
    fleet.report(job.attempt.id, "a", failure=Failure("a", "rank 0 exited with code 7", exit_code=7))
    fleet.core.handle(CancelRequested(job.id, "me"), now=2)
    fleet.ends(job, "a", code=7)
    assert (job.state, job.exit_code) == ("failed", 7)


def test_ray_stays_up_on_other_nodes_until_a_stopping_driver_has_exited(fleet):
    job = fleet.running(ray=True)
    fleet.core.handle(CancelRequested(job.id, "me"), now=2)
    assert fleet.goals() == {"a": [Goal.STOP], "b": [Goal.RUN]}
    assert SendDesired("b") in fleet.ends(job, "a")
    assert fleet.goals()["b"] == [Goal.STOP]


def test_ray_job_whose_nodes_differ_in_python_fails_with_both_versions(fleet):
    job = fleet.submit(ray=True)
    fleet.report(job.attempt.id, "a", phase=Phase.PREPARED, versions="Ray 2.52.0 on Python 3.12.1")
    fleet.report(job.attempt.id, "b", phase=Phase.PREPARED, versions="Ray 2.52.0 on Python 3.12.8")
    assert job.failure.message == "Ray 2.52.0 on Python 3.12.8 cannot join the head's Ray 2.52.0 on Python 3.12.1"


def test_silent_node_stops_nothing_and_gets_nothing_new(fleet):
    job = fleet.running(nodes=1)
    for node in NODES:
        fleet.core.handle(NodeDisconnected(node, "session"), now=2)
    assert (job.state, fleet.reason(fleet.submit(nodes=1))) == ("running", "nodes_not_ready")


def test_cancelled_ray_job_whose_head_is_gone_stops_on_its_other_nodes(fleet):
    job = fleet.running(ray=True)
    for event in (NodeDisconnected("a", "session"), CancelRequested(job.id, "me"), NodeTimedOut("a")):
        fleet.core.handle(event, now=2)
    assert fleet.goals() == {"a": [Goal.STOP], "b": [Goal.STOP]}
    fleet.ends(job, "b")
    assert (job.state, fleet.goals()["a"]) == ("cancelled", [Goal.STOP])


def test_time_limit_is_final_even_if_a_peers_crash_is_heard_of_first(fleet):
    job = fleet.running(retries=1)
    fleet.ends(job, "b", code=1, failure=Failure("b", "rank 2 exited with code 1", "worker_failed", exit_code=1))
    fleet.ends(job, "a", code=143, failure=Failure("a", "the time ran out", "time_limit", exit_code=124))
    assert (job.state, job.exit_code) == ("failed", 124)


def test_faults_and_a_jobs_own_failures_draw_on_separate_budgets(fleet):
    job = fleet.running(nodes=1, retries=1, fault_retries=1)
    fleet.ends(job, "a", code=1, failure=Failure("a", "the host rebooted", "host_rebooted"))
    assert (job.attempt.number, list(job.attempt.nodes)) == (2, ["b"])
    fleet.ends(job, "b", code=1, failure=Failure("b", "rank 0 exited with code 1", "worker_failed"))
    assert (job.state, job.retry_at) == ("queued", 2)


def test_reminder_leaves_a_job_alone_that_has_ended_and_is_yet_to_be_saved(fleet):
    job = fleet.running(nodes=1, stall=10)
    fleet.core.handle(CancelRequested(job.id, "me"), now=2)
    fleet.ends(job, "a")
    assert (fleet.core.handle(StallDue(job.id), now=3), job.state) == ([], "cancelled")


def test_agent_that_knows_no_leases_gets_no_new_work(fleet):
    fleet.core.handle(NodeConnected(Observed(inventory("a"))), now=2)
    assert list(fleet.submit(nodes=1).attempt.nodes) == ["b"]
    assert "upgrade it" in fleet.core.nodes["a"].status(now=2).reason


def test_restarted_core_gives_the_same_orders_from_what_was_saved(fleet):
    job = fleet.running()
    stored = Submitted(codec.loads(Job, codec.dumps(job)))
    restarted = Core("second", FleetSettings(), [NodeRecord(inventory(node)) for node in NODES], [stored])
    assert restarted.desired("b").orders == fleet.core.desired("b").orders


def test_attempt_that_the_database_does_not_know_is_left_to_run_on_its_gpus(fleet):
    fleet.report("stranger", "a", phase=Phase.RUNNING, gpu_uuids=("a/1",))
    assert [gpu.state for gpu in fleet.core.nodes["a"].gpus()] == ["free", "foreign"]
    assert fleet.core.desired("a").orders == ()
    assert list(fleet.submit(nodes=1).attempt.nodes) == ["b"]


def test_second_agent_with_the_same_gpus_is_refused_naming_the_first(fleet):
    with pytest.raises(RefusedError, match="a/0 already belongs to a"):
        check_newcomer(fleet.core, Observed(replace(inventory("a"), name="c")))


def test_queued_jobs_venvs_are_built_one_at_a_time_on_each_node(fleet):
    fleet.running()
    first, second = fleet.submit(venv=PROJECT), fleet.submit(venv=PROJECT)
    assert [fleet.prefetch_on(node).launch.job_id for node in NODES] == [first.id, first.id]
    fleet.report(fleet.prefetch_on("a").attempt_id, "a", phase=Phase.ENDED)
    assert [fleet.prefetch_on(node).launch.job_id for node in NODES] == [second.id, first.id]


@pytest.mark.parametrize(("code", "state"), [("build_failed", "failed"), ("supervisor_killed", "queued")])
def test_queued_job_fails_only_once_no_node_could_build_its_venv(fleet, code, state):
    fleet.running()
    job = fleet.submit(venv=PROJECT)
    for node in NODES:
        assert job.state == "queued"
        fleet.report(fleet.prefetch_on(node).attempt_id, node, phase=Phase.ENDED, failure=Failure(node, "no", code))
    assert (job.state, job.attempt) == (state, None)


def test_prefetch_goes_on_where_its_job_starts_and_stops_when_that_is_cancelled(fleet):
    blocker, job = fleet.running(), fleet.submit(nodes=1, venv=PROJECT)
    for node in NODES:
        fleet.ends(blocker, node)
    assert fleet.goals() == {"a": [Goal.PREPARE, Goal.PREPARE], "b": [Goal.STOP]}
    fleet.core.handle(CancelRequested(job.id, "me"), now=2)
    assert fleet.goals()["a"] == [Goal.STOP, Goal.STOP]


def test_cancelled_jobs_prefetch_is_stopped(fleet):
    fleet.running()
    job = fleet.submit(venv=PROJECT)
    fleet.core.handle(CancelRequested(job.id, "me"), now=2)
    assert fleet.goals()["a"] == [Goal.RUN, Goal.STOP]
