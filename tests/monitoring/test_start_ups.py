"""What the coordinator makes of a job's changes, on a clock that the test holds."""

import pytest

from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.start_ups import StartUps
from nodeagent.model.attempt import Bundle, Phase, Report
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from nodeagent.model.status import Failure
from nodeagent.model.venv import VenvKind, VenvSpec

NODES = ("a", "b")


class Story:
    """Of one job on two nodes, submitted at time 100."""

    def __init__(self, **spec):
        group = GroupSpec(("python",), Shape(2, spread=True, gpus=1), VenvSpec(VenvKind.PROJECT, "."))
        self.job = Job("job", "request", "me", JobSpec("job", (group,), Code(in_place="/code"), **spec), 100)
        self.start_ups = StartUps([])

    def placed(self, at):
        bundles = tuple(Bundle(rank, node, (0,), (node,), 1, 1, rank, 1) for rank, node in enumerate(NODES))
        self.job.start(Attempt(f"attempt at {at}", len(self.job.past) + 1, bundles, "a.example"))
        self.start_ups.observe(self.job, at)

    def reached(self, phase, at, nodes=NODES, **report):
        for node in nodes:
            self.job.observe(node, Report(self.job.attempt.id, phase, **report), at)
            self.job.advance({}, at)
            self.start_ups.observe(self.job, at)

    def read(self, name):
        """The values that are not 0, by their labels' values."""
        samples = (sample for family in self.start_ups.families(NODES) for sample in family.samples)
        return {" ".join(s.labels.values()): s.value for s in samples if s.name == f"nodeagent_{name}" and s.value}


def test_ray_job_has_three_phases_that_each_last_until_the_slowest_node_is_through():
    story = Story(ray=True)
    story.placed(at=130)
    story.reached(Phase.PREPARED, at=131, nodes="a")
    story.reached(Phase.PREPARED, at=190, nodes="b", venv_built=True)
    story.reached(Phase.JOINED, at=194)
    story.reached(Phase.RUNNING, at=195)
    story.reached(Phase.ENDED, at=900)
    assert story.read("queue_wait_seconds_sum") == {"": 30}
    assert story.read("startup_phase_seconds_sum") == {"prepare": 60, "ray": 4, "workers": 1}
    assert story.read("startup_phase_seconds_count") == {"prepare": 1, "ray": 1, "workers": 1}
    assert story.read("venv_cache_lookups_total") == {"a hit": 1, "b miss": 1}


@pytest.mark.parametrize("ending", [{"declined": "GPU 0 is no longer free"}, {"failure": Failure("a", "boom")}])
def test_job_that_goes_back_to_the_queue_waits_anew_and_its_broken_start_is_not_timed(ending):
    story = Story(retries=1)
    story.placed(at=101)
    story.reached(Phase.ENDED, at=500, **ending)
    story.placed(at=520)
    assert story.read("queue_wait_seconds_count") == {"": 2}
    assert story.read("queue_wait_seconds_sum") == {"": 1 + 20}
    assert story.read("startup_phase_seconds_count") == story.read("venv_cache_lookups_total") == {}


def test_attempt_from_before_a_restart_is_not_counted_again():
    story = Story()
    story.placed(at=101)
    story.start_ups = StartUps([story.job])
    story.reached(Phase.PREPARED, at=102)
    story.reached(Phase.RUNNING, at=103)
    assert story.read("queue_wait_seconds_count") == story.read("startup_phase_seconds_count") == {}
