"""Faults that are injected into a simulated node."""

import asyncio
from functools import partial

import pytest

from nodeagent.errors import RefusedError
from nodeagent.gpus import faults
from nodeagent.gpus.health import foreign_use, judge_reading
from nodeagent.gpus.simulated import Simulation

SIMULATION = Simulation(1, 4)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ("longer-than-a-socket-path-" * 5) / "faults"


@pytest.fixture
def inject(folder):
    return lambda gpu, kind: faults.inject(folder, gpu, kind, SIMULATION)


@pytest.fixture
def start(watch, folder):
    return partial(watch, SIMULATION, faults=folder)


def test_xids_are_delivered_once_and_in_order_whether_or_not_the_agent_was_up(run, inject, start):
    inject(3, "XID=31")
    inject(3, "xid=31")
    node = start()
    assert node.codes() == [31, 31]
    inject(0, "lost")
    inject(1, "xid=79")
    node.wait_for_xids(3)
    assert [xid.uuid for xid in node.xids] == [node.first.gpus[index].uuid for index in (3, 3, 1)]
    run(node.sampler.close())
    assert start().xids == []


def test_lost_gpu_shifts_the_later_ones_across_a_restart_until_it_is_cleared(run, inject, start):
    node = start()
    healthy = node.first
    inject(1, "lost")
    lost = node.next_sample()
    assert [(gpu.index, gpu.uuid) for gpu in lost.gpus] == [*enumerate(healthy.gpus[i].uuid for i in (0, 2, 3))]
    run(node.sampler.close())

    node = start()
    assert node.first == lost
    inject(2, "ecc")
    assert [each.uuid for each in node.sample().readings if each.uncorrected_ecc_errors] == [healthy.gpus[2].uuid]
    inject(1, "clear")
    taken = node.sample()
    assert taken.gpus == healthy.gpus
    assert taken.readings[2].uncorrected_ecc_errors == 1


def test_faults_of_single_gpus_read_as_the_health_rules_expect(inject, start):
    for gpu, kind in [(0, "Foreign"), (1, "display"), (2, "ecc"), (2, "ecc"), (3, "remap")]:
        inject(gpu, kind)
    readings = start().first.readings
    assert [foreign_use(each) for each in readings] == ["in use by alice (pid 4200000, 30 GiB)", None, None, None]
    assert readings[1].processes[0].graphics
    assert [judge_reading(each, accepted_ecc_errors=1) is not None for each in readings] == [False, False, True, True]


def test_mismatch_is_an_error_until_any_gpu_is_cleared(inject, start):
    node = start()
    inject(0, "mismatch")
    assert "drain, then reboot" in node.next_sample().error
    inject(3, "clear")
    assert node.next_sample() == node.first


def test_hang_is_an_error_at_the_deadline(inject, start):
    inject(0, "hang")
    assert "did not answer within 0.1 s" in start(deadline=0.1).first.error


def test_hang_lets_xids_through_and_ends_when_it_is_cleared(run, inject, start):
    node = start(deadline=3600)
    inject(0, "hang")

    async def start_sampling():
        return asyncio.create_task(node.sampler.sample())

    caller = run(start_sampling())
    inject(0, "xid=119")
    node.wait_for_xids(1)
    assert not caller.done()
    inject(0, "clear")
    assert run(asyncio.wait_for(caller, 30)) == node.first


def test_real_gpus_ignore_injected_faults(host, inject, watch, folder):
    inject(0, "lost")
    assert len(watch(faults=folder).first.gpus) == 2


@pytest.mark.parametrize("kind", ["", "melt", "xid", "xid=", "xid=N", "xid=0", "xid=-1", "xid=1000", "../lost"])
def test_unknown_kind_is_refused_with_the_kinds_and_changes_nothing(inject, folder, kind):
    with pytest.raises(RefusedError, match="xid=N, lost, foreign, display, ecc, remap, hang, mismatch, clear"):
        inject(0, kind)
    assert not folder.exists()


@pytest.mark.parametrize("gpu", [-1, 4])
def test_gpu_that_the_node_never_had_is_refused(inject, gpu):
    with pytest.raises(RefusedError, match="from 0 to 3"):
        inject(gpu, "lost")
