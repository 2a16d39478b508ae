"""An hour of GPU load, in made-up time."""

from dataclasses import replace

import pytest

from nodeagent.coordinator.readings import STEPS, Readings
from nodeagent.model.node import GpuLoad
from nodeagent.model.overview import UNKNOWN
from tests.cores.test_coordinator_core import Fleet

GPU, NOTHING = "a/0", (UNKNOWN, UNKNOWN)


@pytest.fixture
def readings():
    return Readings()


@pytest.fixture
def read(readings):
    """Reports one GPU, of a job that has run since second 1, at each of the times."""
    fleet = Fleet()
    fleet.running()
    node = fleet.core.nodes["a"]

    def read(utilization, times):
        node.observed = replace(node.observed, loads=(GpuLoad(GPU, utilization, 1),))
        for now in times:
            readings.record(node, now)

    return read


def test_gpu_is_idle_after_a_minute_without_work_and_until_it_works(readings, read):
    read(0.9, range(10, 101, 10))
    read(0, range(110, 151, 10))
    assert not readings.is_idle("a", GPU, held_since=1, now=150)
    read(0, [160])
    assert readings.is_idle("a", GPU, held_since=1, now=160)
    assert not readings.is_idle("a", GPU, held_since=130, now=160), "the time before it was held does not count"
    read(0.5, [170])
    assert not readings.is_idle("a", GPU, held_since=1, now=170)


def test_gpu_that_cannot_be_read_is_not_called_idle(readings, read):
    read(None, range(10, 201, 10))
    assert not readings.is_idle("a", GPU, held_since=1, now=200)
    read(0, range(210, 301, 10))
    assert not readings.is_idle("a", GPU, held_since=1, now=400)
    assert readings.latest("a", GPU, now=400) == NOTHING


def test_silence_is_a_gap_in_the_history_and_no_busy_time(readings, read):
    read(0.5, [10, 20, 30, 100, 110])
    assert readings.history("a", GPU, now=120)[-12:] == [*[(50, 100)] * 3, *[NOTHING] * 6, *[(50, 100)] * 2, NOTHING]
    assert readings.busy == {("me", 0): 30 * 500}


def test_history_is_the_last_hour(readings, read):
    read(0.1, range(10, 3001, 10))
    read(0.2, range(3010, 6001, 10))
    assert [point[0] for point in readings.history("a", GPU, now=6000)] == [10] * 60 + [20] * 300
    assert readings.history("a", GPU, now=10_000) == [NOTHING] * STEPS
