from dataclasses import replace
from itertools import count

import pytest

from nodeagent.agent.core import Core
from nodeagent.agent.events import (
    AttemptLost,
    CodeFetched,
    DesiredReceived,
    Emit,
    FetchCode,
    Forget,
    Forward,
    Inspect,
    Inspected,
    LocksProbed,
    Reported,
    Sampled,
    SaveGpus,
    SendObserved,
    StartSupervisor,
)
from nodeagent.agent.ledger import GpuRecord, Ledger
from nodeagent.model.attempt import Bundle, Goal, Launch, Order, Phase, Report, WorkerReport
from nodeagent.model.gpu import Gpu, GpuProcess, GpuReading, GpuSample
from nodeagent.model.node import Desired, Inventory
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape

GPUS = tuple(Gpu(f"GPU-{index}", index, "H100", 1) for index in range(4))
SPEC = JobSpec("job", (GroupSpec(("python",), Shape(gpus=1)),), Code(in_place="/code"))
LAUNCH = Launch("job", 1, SPEC, (Bundle(0, "a", (2,), ("GPU-2",), 1000, 1, 0, 1),), 1, 1, 1)
PREPARE = Order("x", Goal.PREPARE, LAUNCH)


class Agent:
    def __init__(self, limits=None, adopted=(), record=None, gpus=GPUS):
        self.ledger = Ledger(Inventory("a", "127.0.0.2", 8000, 8 << 30), limits or {}, record or GpuRecord())
        self.core = Core(self.ledger, adopted)
        self._versions = count(1)
        self.feed(Sampled(GpuSample(gpus)))

    def feed(self, event):
        """The effects that do something."""
        return [
            effect
            for effect in self.core.handle(event, now=0)
            if not isinstance(effect, Emit | SendObserved | SaveGpus)
        ]

    def told(self, *orders, acknowledged=(), version=None, epoch="first"):
        return self.feed(DesiredReceived(Desired(epoch, version or next(self._versions), orders, acknowledged)))

    def supervising(self):
        self.told(PREPARE)
        self.feed(CodeFetched("x"))

    @property
    def report(self):
        [report] = self.core.observed(clock=0).reports
        return report


@pytest.fixture
def agent():
    return Agent()


def test_repeated_order_starts_one_supervisor(agent):
    assert agent.told(PREPARE) == [FetchCode("x", LAUNCH)]
    assert agent.told(PREPARE) == []
    assert agent.feed(CodeFetched("x")) == [StartSupervisor("x", LAUNCH), Forward(Order("x", Goal.PREPARE))]
    assert agent.told(PREPARE, epoch="second") == []


def test_late_desired_state_is_ignored(agent):
    agent.told(version=5)
    assert agent.told(PREPARE, version=4) == []


def test_attempt_that_is_absent_from_the_desired_state_runs_on(agent):
    agent.supervising()
    assert agent.told(epoch="restored", acknowledged=("x",)) == []
    assert agent.core.live_attempts() == {"x"}


def test_stop_while_the_code_is_on_its_way_starts_nothing(agent):
    agent.told(PREPARE)
    agent.told(Order("x", Goal.STOP))
    assert agent.feed(CodeFetched("x")) == []
    assert (agent.report.phase, agent.report.failure) == (Phase.ENDED, None)


def test_result_is_kept_until_it_is_acknowledged(agent):
    agent.supervising()
    agent.feed(Reported(result := Report("x", Phase.ENDED, workers=(WorkerReport(0, 9, 7),))))
    agent.told()
    assert agent.report == result
    assert agent.told(acknowledged=("x",)) == [Forget("x")]
    assert agent.core.observed(clock=0).reports == ()


def test_order_to_run_what_was_never_prepared_fails_it(agent):
    assert agent.told(Order("x", Goal.RUN)) == []
    assert (agent.report.phase, agent.report.failure.code) == (Phase.ENDED, "state_lost")


def test_adopted_attempt_gets_orders_and_no_second_supervisor():
    agent = Agent(adopted=[Report("x")])
    assert agent.told(PREPARE) == [Forward(Order("x", Goal.PREPARE))]


def test_lost_supervisor_keeps_what_it_had_reported(agent):
    agent.supervising()
    agent.feed(Reported(Report("x", Phase.RUNNING, workers=(WorkerReport(0, 9),))))
    agent.feed(AttemptLost("x", "supervisor_killed", "gone"))
    assert (agent.report.workers[0].pid, agent.report.failure.code) == (9, "supervisor_killed")


def test_gpu_whose_index_shifted_since_placement_is_declined(agent):
    agent.told(PREPARE)
    agent.feed(Sampled(GpuSample((GPUS[0], replace(GPUS[2], index=1), replace(GPUS[3], index=2)))))
    assert agent.feed(CodeFetched("x")) == []
    assert agent.report.declined == "GPU 2 has changed since the job was placed"
    assert agent.core.inventory.missing == ("GPU-1",)


def test_gpu_that_a_stranger_has_taken_since_placement_is_declined(agent):
    agent.told(PREPARE)
    agent.feed(Sampled(GpuSample(GPUS, (GpuReading("GPU-2", 30 << 30, processes=(GpuProcess(77, 30 << 30, "eve"),)),))))
    assert agent.feed(CodeFetched("x")) == []
    assert (agent.report.declined, list(agent.core.inventory.foreign)) == ("GPU 2 is no longer free", ["GPU-2"])


def test_attempt_ends_only_with_a_sample_that_shows_whether_its_memory_was_released(agent):
    agent.supervising()
    assert agent.feed(Reported(Report("x", Phase.ENDED, ("GPU-2",)))) == [Inspect("x")]
    agent.feed(Sampled(GpuSample(GPUS, (GpuReading("GPU-2", 30 << 30),))))
    assert (agent.report.phase, agent.core.inventory.foreign) == (Phase.PREPARING, {})
    agent.feed(Inspected("x"))
    assert (agent.report.phase, list(agent.core.inventory.foreign)) == (Phase.ENDED, ["GPU-2"])


def test_restarted_agent_takes_no_other_gpu_for_one_of_its_own_that_is_lost():
    record = Agent({"config": "0,1"}).ledger.record
    shifted = (GPUS[0], replace(GPUS[2], index=1), replace(GPUS[3], index=2))
    inventory = Agent({"config": "0,1"}, record=record, gpus=shifted).core.inventory
    assert (inventory.gpus, inventory.missing) == (GPUS[:2], ("GPU-1",))


def test_agent_that_starts_before_the_driver_quarantines_nothing():
    agent = Agent(record=Agent().ledger.record, gpus=())
    assert "driver is not loaded" in agent.core.inventory.problem
    agent.feed(Sampled(GpuSample(GPUS)))
    assert (agent.core.inventory.problem, agent.core.inventory.faults) == (None, ())


def test_failed_sample_keeps_the_inventory_and_says_why(agent):
    agent.feed(Sampled(GpuSample(error="NVML hangs")))
    assert (agent.core.inventory.gpus, agent.core.inventory.problem) == (GPUS, "NVML hangs")
    agent.feed(Sampled(GpuSample(GPUS)))
    assert agent.core.inventory.problem is None


def test_own_supervisors_lock_is_not_reported_as_someone_elses(agent):
    agent.supervising()
    agent.feed(LocksProbed(frozenset({"GPU-0", "GPU-2"})))
    assert agent.core.inventory.locked == ("GPU-0",)


def test_limited_agent_has_the_gpus_on_both_lists_and_their_share_of_the_host():
    inventory = Agent({"config": "0,1", "CUDA_VISIBLE_DEVICES": "1,3"}).core.inventory
    assert (inventory.gpus, inventory.millicpus, inventory.memory_bytes) == ((GPUS[1],), 2000, 2 << 30)
