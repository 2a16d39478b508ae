"""`nodeagent doctor`, with no fleet. NVML, InfiniBand's sysfs and the kernel's clock are stand-ins."""

import subprocess

import pytest

from tests.doctor.hosts import infiniband, needs_mounts, on_a_host_where, said, shm
from tests.support.nvml import DRIVER_MISMATCH, DRIVER_NOT_LOADED, FUNCTION_NOT_FOUND
from tests.support.shell import alive
from tests.support.waiting import until

pytestmark = needs_mounts

CLOCK = """
#include <stdlib.h>
#include <sys/timex.h>
int adjtimex(struct timex *state) {
    state->maxerror = atol(getenv("CLOCK_ERROR"));
    return state->modes ? -1 : 0;
}
"""


@pytest.fixture(scope="module")
def clock(nvml_library, tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=CLOCK, text=True, check=True)
    return lambda microseconds: {"LD_PRELOAD": str(library), "CLOCK_ERROR": str(microseconds)}


def test_sound_host_passes_with_a_power_cap_and_a_mere_warning(shell, nvml, clock):
    nvml.set(values={0: {"clock_reasons": 0x1 | 0x4}, 1: {"not_persistent": 1}}, noisy=True)
    shell.configure('[agent]\nmin_free_disk = "1MiB"')
    on_a_host_where(shell, f"{shm('2g')}\n{infiniband()}")
    ran = shell("doctor", env=nvml.env | clock(3000))
    rows = [line.split(maxsplit=3) for line in ran.stdout.splitlines()[1:] if "fix: " not in line]
    assert {row[1]: row[2] for row in rows} == {
        **dict.fromkeys(["driver", "clocks", "time", "limits", "shm", "disk", "uv", "python", "infiniband"], "ok"),
        "persistence": "warning",
    }
    for fact in ("580.65.06, with 2 x NVIDIA H100", "off on GPU 1,", "fix: sudo nvidia-smi -pm 1", "within 3 ms"):
        assert fact in ran.stdout
    assert ran.stderr == "0 failures, 1 warning\n"


def test_sick_host_fails_with_the_numbers_and_a_fix_for_each_fault(shell, nvml, clock):
    hot_on_an_old_driver = {"clock_reasons": 0x40, "nvmlDeviceGetCurrentClocksEventReasons": FUNCTION_NOT_FOUND}
    nvml.set(4, lost=[3], mig=[2], values={0: {"ecc_errors": 2}, 1: hot_on_an_old_driver})
    shell.configure('[agent]\nname = "gpu-3"\nmin_free_disk = "1000T"\ncache_dir = "/dev/null/cache"')
    ports = infiniband(mlx5_0="4: ACTIVE", mlx5_1="1: DOWN", mlx5_2="2: INIT")
    on_a_host_where(shell, f"{shm('64m')}\n{ports}\nulimit -n 1024 -l 64")
    found = shell.json("doctor", env=nvml.env | clock(16_000_000) | {"NODEAGENT_UV": "/bin/false"}, code=1)
    for check, severity, fact in [
        ("driver", "failure", "GPU 0: 2 uncorrected ECC errors"),
        ("driver", "failure", "GPU 2 is in MIG mode"),
        ("driver", "failure", "a GPU that is lost"),
        ("clocks", "failure", "GPU 1 is slowed by heat"),
        ("time", "warning", "not kept in sync"),
        ("limits", "failure", "open files is 1024"),
        ("limits", "failure", "locked memory is limited to 64 KiB"),
        ("shm", "failure", "gpu-3 has 64 MiB free in /dev/shm, and 1 GiB is needed"),
        ("disk", "failure", "new work needs 1000 TiB"),
        ("disk", "failure", "/dev/null/cache cannot be written to"),
        ("uv", "failure", "/bin/false fails"),
        ("infiniband", "warning", "mlx5_1 port 1 is DOWN"),
        ("infiniband", "failure", "mlx5_2 port 1 is INIT | start a subnet manager"),
    ]:
        assert fact in said(found, check, severity)
    assert all(each["fix"] for each in found if each["severity"] != "ok")


def test_hung_driver_fails_its_own_check_and_leaves_no_process(shell, nvml):
    nvml.set(hang=True)
    shell.configure('[agent]\ngpu_timeout = "1s"')
    found = shell.json("doctor", env=nvml.env, code=1)
    assert "no answer within 1 s" in said(found, "driver", "failure")
    assert said(found, "python", "ok")
    [hung] = nvml.hung_pids()
    until(lambda: not alive(hung))


@pytest.mark.parametrize(
    ("error", "fact"),
    [(DRIVER_MISMATCH, "as after an upgrade | drain, then reboot"), (DRIVER_NOT_LOADED, "1 NVIDIA GPU, and no driver")],
)
def test_driver_that_cannot_start_is_explained(shell, nvml, error, fact):
    nvml.set(init_error=error)
    card = "mkdir {0}; echo 0x10de > {0}/vendor; echo {1} > {0}/class"
    cards = f"{card.format('gpu', '0x030200')}; {card.format('its-audio', '0x040300')}"
    on_a_host_where(shell, f"mount -t tmpfs tmpfs /sys/bus; mkdir -p /sys/bus/pci/devices; (cd $_; {cards})")
    assert fact in said(shell.json("doctor", env=nvml.env, code=1), "driver", "failure")
