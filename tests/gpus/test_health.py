import pytest

from nodeagent.gpus.health import Verdict, foreign_use, judge_reading, judge_xid
from nodeagent.model.gpu import GpuProcess, GpuReading, Xid

MIB, GIB = 2**20, 2**30
NONE, RESET, REBOOT, DRAIN_AND_RESET = 0, 1, 2, 4


def effect(verdict):
    return "nothing" if verdict is None else "stop" if verdict.fatal else "drain"


def used(*processes, unlisted=0):
    total = unlisted + sum(process.memory_bytes or 0 for process in processes)
    return foreign_use(GpuReading("GPU-a", total, processes=processes))


def display(size):
    return GpuProcess(900, size, "gdm", graphics=True)


@pytest.mark.parametrize(
    ("codes", "effects"),
    [
        # With the recovery action unknown, none, "drain and reset" and "reset".
        ([13, 31, 43, 45, 63, 68, 92, 94], "nothing nothing nothing nothing"),
        ([109, 144, 150, 154, 159, 172, 999], "nothing nothing drain stop"),
        ([48, 64, 74], "drain drain drain stop"),
        ([62, 119, 120, 140], "stop drain stop stop"),
        ([79, 95], "stop stop stop stop"),
    ],
)
def test_xid_has_the_effect_of_its_class_and_of_the_recovery_action(codes, effects):
    for code in codes:
        verdicts = [judge_xid(Xid("GPU-a", code, action)) for action in (None, NONE, DRAIN_AND_RESET, RESET)]
        assert [effect(verdict) for verdict in verdicts] == effects.split(), code


def test_verdict_names_the_xid_and_the_next_step():
    assert judge_xid(Xid("GPU-a", 79)) == Verdict("Xid 79: it has fallen off the bus; reboot the host", fatal=True)
    assert judge_xid(Xid("GPU-a", 154, REBOOT)).reason == "Xid 154: the driver asks for a reboot of the host"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "nothing"),
        ({"uncorrected_ecc_errors": 2, "remap_failed": False, "recovery_action": NONE}, "nothing"),
        ({"uncorrected_ecc_errors": 3}, "drain"),
        ({"remap_failed": True}, "drain"),
        ({"recovery_action": DRAIN_AND_RESET}, "drain"),
        ({"recovery_action": REBOOT}, "drain"),
        ({"recovery_action": 99}, "drain"),
        ({"uncorrected_ecc_errors": 3, "remap_failed": True, "recovery_action": RESET}, "stop"),
    ],
)
def test_reading_stops_a_job_only_when_the_driver_asks_for_a_reset(fields, expected):
    assert effect(judge_reading(GpuReading("GPU-a", **fields), accepted_ecc_errors=2)) == expected


def test_gpu_that_is_idle_unreadable_or_drives_a_desktop_is_not_foreign():
    assert foreign_use(GpuReading("GPU-a")) is None
    assert used(unlisted=600 * MIB) is None
    assert used(display(100 * MIB), unlisted=600 * MIB) is None
    assert used(display(None), unlisted=1500 * MIB) is None


def test_any_computing_process_and_a_large_drawing_one_are_foreign():
    assert used(GpuProcess(7, 80 * MIB, "bo"), display(100 * MIB)) == "in use by bo (pid 7, under 1 GiB)"
    assert used(GpuProcess(7)) == "in use by an unknown user (pid 7)"
    assert used(display(30 * GIB)) == "in use by gdm (pid 900, 30 GiB)"


def test_memory_of_no_visible_process_is_foreign_and_not_blamed_on_the_display():
    for text in (used(unlisted=30 * GIB), used(display(100 * MIB), unlisted=30 * GIB)):
        assert text.startswith("30 GiB is in use by no visible process")


def test_largest_three_users_are_named_in_words_that_survive_small_changes():
    def text(drift):
        sizes = [GIB, 9 * GIB - drift, 9 * GIB + drift, 20 * GIB, MIB]
        return used(*(GpuProcess(pid, size, "bo") for pid, size in enumerate(sizes, 1)))

    expected = "in use by bo (pid 4, 20 GiB), bo (pid 2, 9 GiB), bo (pid 3, 9 GiB) and 2 more"
    assert text(0) == text(200 * MIB) == expected
