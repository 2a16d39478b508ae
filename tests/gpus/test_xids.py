"""Xids from the stand-in library, through the real pynvml and the sampler's child."""

import asyncio
import time

from nodeagent.model.gpu import Xid
from tests.support.nvml import NOT_SUPPORTED
from tests.support.waiting import until


def test_xids_arrive_once_each_without_a_sample_and_bring_the_next_one_forward(host, watch):
    watched = watch()
    host.raise_xids(1, 31, 31, 79)
    watched.wait_for_xids(3)
    watched.next_sample()
    assert [(xid.uuid, xid.code) for xid in watched.xids] == [(host.uuids[1], code) for code in (31, 31, 79)]


def test_xid_carries_the_recovery_action_when_the_driver_is_prompt(host, watch):
    watched = watch()
    host.set(values={0: {"recovery_action": 4}})

    def latest_xid():
        host.raise_xids(0, 154)
        watched.sample()
        return watched.xids[-1]

    until(lambda: latest_xid() == Xid(host.uuids[0], 154, recovery_action=4), timeout=10)


def test_xid_that_the_waiting_thread_is_slow_to_pass_on_precedes_the_sample_and_is_not_repeated(host, watch):
    watched = watch()
    host.set(late_wakeups=True)
    host.raise_xids(0, 48)
    watched.sample()
    assert watched.codes() == [48]
    host.set()
    host.raise_xids(0, 13)
    watched.wait_for_xids(2)
    assert watched.codes() == [48, 13]


def test_xids_arrive_during_a_hang_after_its_deadline_and_once_it_is_over(host, run, watch):
    watched = watch(deadline=1)
    until(lambda: watched.sample().gpus)
    host.set(hang=True)

    async def start_hanging():
        caller = asyncio.create_task(watched.sampler.sample())
        await asyncio.to_thread(until, host.hung_pids)
        return caller

    caller = run(start_hanging())
    host.raise_xids(0, 119)
    watched.wait_for_xids(1)
    assert not caller.done()
    assert watched.xids == [Xid(host.uuids[0], 119, recovery_action=None)]

    assert "did not answer" in watched.sample().error
    assert len(host.hung_pids()) == 1  # That caller did not sit through a second deadline, with a second child.
    host.raise_xids(0, 120)
    watched.wait_for_xids(2)

    host.set()
    until(lambda: watched.sample().gpus)
    host.raise_xids(0, 13)
    watched.sample()
    assert watched.codes() == [119, 120, 13]


def test_xid_that_a_hung_child_and_its_hung_successor_both_hear_arrives_once(host, run, watch):
    watched = watch(deadline=1)
    until(lambda: watched.sample().gpus)
    host.set(values={1: {"hang": 1}})
    assert watched.sample().error

    async def scenario():
        caller = asyncio.create_task(watched.sampler.sample())
        await asyncio.to_thread(until, lambda: caller.done() or len(host.hung_pids()) == 2)
        host.raise_xids(0, 31)
        await caller

    run(scenario())
    watched.wait_for_xids(1)
    assert watched.codes() == [31]


def test_gpu_lost_with_no_xid_is_noticed_at_once_and_watched_again_when_it_returns(host, watch):
    watched = watch()
    host.set(lost=[0])
    assert [gpu.uuid for gpu in watched.next_sample().gpus] == [host.uuids[1]]
    host.raise_xids(0, 79)
    watched.sample()
    assert watched.codes() == [79]
    host.set()
    watched.sample()
    host.raise_xids(0, 13)
    watched.wait_for_xids(2)
    watched.sample()
    assert watched.codes() == [79, 13]


def test_storm_of_xids_is_delivered_whole_but_brings_only_one_sample_a_second(host, watch):
    watched = watch()
    start = time.monotonic()
    for _ in range(2):
        host.raise_xids(0, *[13] * 100)
        watched.next_sample()
    assert time.monotonic() - start >= 1
    assert len(watched.xids) == 200


def test_gpu_without_events_is_usable(host, sample):
    host.set(errors={"nvmlDeviceRegisterEvents": NOT_SUPPORTED})
    assert [gpu.unusable for gpu in sample().gpus] == [None, None]
