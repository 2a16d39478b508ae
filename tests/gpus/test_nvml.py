"""The reader, in the sampler's child, through the real pynvml."""

import os
import pwd

import psutil
import pytest

from nodeagent.gpus import kernel
from nodeagent.gpus.health import foreign_use
from nodeagent.model.gpu import Gpu, GpuProcess, GpuReading, GpuSample
from tests.support.nvml import (
    DRIVER_MISMATCH,
    DRIVER_NOT_LOADED,
    FUNCTION_NOT_FOUND,
    GPU_IS_LOST,
    HANDLE_CALL,
    MEMORY_CALLS,
    MIB,
    NO_PERMISSION,
    NOT_SUPPORTED,
    UNKNOWN,
)

PID = 5_000_000  # Above every real one, so it has no user.


def usable(sample):
    return {gpu.index: gpu.uuid for gpu in sample.gpus if gpu.unusable is None}


def test_data_center_cards_one_of_them_busy_give_every_field(host, sample):
    host.set(processes={1: {PID: 300 * MIB, PID + 1: None}})
    idle, busy = host.uuids
    processes = (GpuProcess(PID, 300 * MIB), GpuProcess(PID + 1))
    assert sample() == GpuSample(
        gpus=(
            Gpu(idle, 0, "NVIDIA H100 80GB HBM3", 81559 * MIB, "0000ABCD:01:00.0"),
            Gpu(busy, 1, "NVIDIA H100 80GB HBM3", 81559 * MIB, "0000ABCD:02:00.0"),
        ),
        readings=(
            GpuReading(idle, 0, 0.0, 71.5, 30.0, 0, (), False, 0),
            GpuReading(busy, 300 * MIB, 0.87, 71.5, 31.0, 0, processes, False, 0),
        ),
        driver_version="580.65.06",
    )


def test_consumer_card_answering_not_supported_is_usable_with_those_fields_empty(host, sample):
    host.set(1, consumer=True)
    taken = sample()
    assert taken.gpus == (Gpu(host.uuids[0], 0, "NVIDIA GeForce RTX 4090", 24564 * MIB, "0000ABCD:01:00.0"),)
    assert taken.readings == (GpuReading(host.uuids[0], memory_used_bytes=0, utilization=0, temperature_celsius=30),)


def test_old_driver_without_the_newer_calls_is_read_through_the_older_ones(host, sample):
    missing = ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetMigMode"]
    host.set(1, processes={0: {PID: MIB}}, errors=dict.fromkeys(missing, FUNCTION_NOT_FOUND))
    taken = sample()
    assert usable(taken) == {0: host.uuids[0]}
    assert taken.readings[0].memory_used_bytes == 513 * MIB
    assert taken.readings[0].processes == (GpuProcess(PID, MIB),)


def test_idle_gpu_of_an_old_driver_is_not_foreign_for_its_reserve(host, sample):
    host.set(1, errors={"nvmlDeviceGetMemoryInfo_v2": FUNCTION_NOT_FOUND})
    (reading,) = sample().readings
    assert (reading.memory_used_bytes, foreign_use(reading)) == (512 * MIB, None)


def test_gpus_whose_memory_the_host_uses_too_count_only_their_processes(host, sample):
    gb10, grace = dict.fromkeys(MEMORY_CALLS, NOT_SUPPORTED), {"own_numa_node": 2, "used": 9000 * MIB}
    host.set(processes={0: {PID: MIB}}, values={0: gb10, 1: grace})
    taken = sample()
    assert usable(taken) == dict(enumerate(host.uuids))
    assert [gpu.memory_bytes for gpu in taken.gpus] == [psutil.virtual_memory().total, 81559 * MIB]
    assert [reading.memory_used_bytes for reading in taken.readings] == [MIB, 0]


def test_health_readings_tell_a_failed_remap_from_a_pending_one(host, sample):
    host.set(values={0: {"remap_pending": 1, "ecc_errors": 2}, 1: {"remap_failed": 1, "recovery_action": 4}})
    health = [(each.uncorrected_ecc_errors, each.remap_failed, each.recovery_action) for each in sample().readings]
    assert health == [(2, False, 0), (0, True, 4)]


def test_process_that_only_draws_is_graphics_and_one_that_also_computes_is_not(host, sample):
    host.set(1, processes={0: {PID: MIB}}, graphics={0: {PID: MIB, PID + 1: 100 * MIB}})
    assert sample().readings[0].processes == (GpuProcess(PID, MIB), GpuProcess(PID + 1, 100 * MIB, graphics=True))


def test_user_of_a_process_is_named_only_from_the_host_pid_namespace(host, sample):
    host.set(1, processes={0: {os.getpid(): MIB}})
    on_host = os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    assert sample().readings[0].processes[0].user == (pwd.getpwuid(os.getuid()).pw_name if on_host else None)


@pytest.mark.parametrize(
    ("namespace", "uid", "user"),
    [(4026531836, 0, "root"), (4026531836, 3_999_999, "uid 3999999"), (4026532999, 0, None)],
)
def test_user_comes_from_the_real_uid_of_a_live_process(tmp_path, namespace, uid, user):
    (tmp_path / "self/ns").mkdir(parents=True)
    (tmp_path / "self/ns/pid").symlink_to(f"pid:[{namespace}]")
    (tmp_path / "7").mkdir()
    (tmp_path / "7/status").write_bytes(b"Name:\t\xff\nUid:\t%d\t1\t1\t1\n" % uid)
    assert (kernel.user_of(7, str(tmp_path)), kernel.user_of(8, str(tmp_path))) == (user, None)


def test_gpu_with_a_failing_sensor_stays_usable_but_not_with_failing_memory(host, sample):
    host.set(1, errors={"nvmlDeviceGetTemperature": UNKNOWN})
    taken = sample()
    assert (taken.gpus[0].unusable, taken.readings[0].temperature_celsius) == (None, None)
    host.set(1, errors=dict.fromkeys(MEMORY_CALLS, UNKNOWN))
    assert "GPU 0 fails with NVML error 999" in sample().gpus[0].unusable


def test_static_facts_once_read_are_not_asked_for_again(host, sample):
    before = sample()
    static = ["nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID", "nvmlDeviceGetName", "nvmlInitWithFlags"]
    host.set(errors=dict.fromkeys(static, GPU_IS_LOST))
    assert sample() == before


def test_gpu_in_mig_mode_is_listed_as_unusable_until_the_mode_ends(host, sample):
    host.set(3, mig=[1])
    taken = sample()
    assert "GPU 1 is in MIG mode" in taken.gpus[1].unusable
    assert usable(taken) == {0: host.uuids[0], 2: host.uuids[2]}
    host.set(3)
    assert sample().gpus[1] == Gpu(host.uuids[1], 1, "NVIDIA H100 80GB HBM3", 81559 * MIB, "0000ABCD:02:00.0")


def test_gpu_that_is_forbidden_later_stays_listed_with_the_reason_and_can_recover(host, sample):
    host.set(3)
    healthy = sample()
    host.set(3, forbidden=[1])
    for taken in (sample(), sample()):
        assert [gpu.uuid for gpu in taken.gpus] == [reading.uuid for reading in taken.readings] == host.uuids
        assert "may not use GPU 1" in taken.gpus[1].unusable
        assert taken.gpus[1].memory_bytes == healthy.gpus[1].memory_bytes
        assert usable(taken) == {0: host.uuids[0], 2: host.uuids[2]}
    host.set(3)
    assert sample() == healthy


def test_lost_gpu_is_absent_with_the_later_ones_moved_up_until_it_returns(host, sample):
    host.set(3)
    healthy = sample()
    host.set(3, lost=[1])
    for taken in (sample(), sample()):
        assert [(gpu.index, gpu.uuid) for gpu in taken.gpus] == [(0, host.uuids[0]), (1, host.uuids[2])]
        assert [reading.uuid for reading in taken.readings] == [host.uuids[0], host.uuids[2]]
    host.set(3)
    assert sample() == healthy


def test_gpu_with_an_unknown_error_is_lost_only_once_it_gives_no_handle_either(host, sample):
    sample()
    host.set(values={0: dict.fromkeys([HANDLE_CALL, *MEMORY_CALLS], UNKNOWN)})
    assert [gpu.unusable is None for gpu in sample().gpus] == [False, True]
    assert [(gpu.index, gpu.uuid) for gpu in sample().gpus] == [(0, host.uuids[1])]


def test_gpus_that_never_gave_a_uuid_are_left_out_of_the_numbering_as_by_cuda(host, sample):
    host.set(4, lost=[0], forbidden=[2])
    taken = sample()
    assert {gpu.index: gpu.uuid for gpu in taken.gpus} == usable(taken) == {0: host.uuids[1], 1: host.uuids[3]}
    assert taken.error is None


def test_only_gpu_lost_right_after_giving_its_uuid_is_absent_and_no_error(host, sample):
    host.set(1, errors={"nvmlDeviceGetName": GPU_IS_LOST})
    assert sample() == GpuSample(driver_version="580.65.06")


def test_host_whose_gpus_are_all_unreadable_is_an_error_and_not_empty(host, sample):
    host.set(forbidden=[0, 1])
    assert "no GPU can be read, of 2" in sample().error


def test_gpu_removed_from_the_count_renumbers_the_others_as_the_driver_does(host, sample):
    host.set(3)
    sample()
    host.set(3, removed=[1])
    assert [(gpu.index, gpu.uuid) for gpu in sample().gpus] == [(0, host.uuids[0]), (1, host.uuids[2])]


def test_host_without_a_library_that_loads_has_no_gpus_and_no_error(tmp_path, monkeypatch, sample):
    (tmp_path / "libnvidia-ml.so.1").touch()  # Hides the real one, where there is one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    assert sample() == GpuSample()


def test_host_without_a_driver_has_no_gpus_and_no_error_until_one_is_loaded(host, sample):
    host.set(init_error=DRIVER_NOT_LOADED)
    assert sample() == GpuSample()
    host.set()
    assert usable(sample()) == dict(enumerate(host.uuids))


@pytest.mark.parametrize(
    ("code", "next_step"),
    [(DRIVER_MISMATCH, "drain, then reboot"), (NO_PERMISSION, "access to /dev/nvidia"), (UNKNOWN, "check nvidia-smi")],
)
def test_driver_that_fails_to_start_gives_the_next_step_and_is_retried(host, sample, code, next_step):
    host.set(init_error=code)
    assert next_step in sample().error
    host.set()
    assert usable(sample()) == dict(enumerate(host.uuids))


@pytest.mark.parametrize(
    ("bus_id", "node"), [("00000000:3B:00.0", 1), ("00000008:01:00.0", None), ("00000000:FF:00.0", None), ("", None)]
)
def test_numa_node_of_an_nvml_bus_id_comes_from_sysfs_where_it_is_known(tmp_path, bus_id, node):
    for device, text in {"0000:3b:00.0": "1\n", "0008:01:00.0": "-1\n"}.items():
        (tmp_path / device).mkdir()
        (tmp_path / device / "numa_node").write_text(text)
    assert kernel.numa_node(bus_id, str(tmp_path)) == node
