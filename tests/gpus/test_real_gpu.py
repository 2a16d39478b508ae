"""The reader against nvidia-smi, on a host that has a GPU: `pytest -m gpu`."""

import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu
MIB = 2**20
WATCH_EVERY_GPU = """
import pynvml
from nodeagent.gpus.xids import XidWatch

class Listener:
    xid = print
    def suspect(self):
        print("a wait for events failed")

pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    XidWatch(pynvml.nvmlDeviceGetHandleByIndex(index), str(index), Listener()).catch_up()
"""


def nvidia_smi(*fields):
    """One row for each GPU, with None for what nvidia-smi cannot tell."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU, and there is no nvidia-smi on PATH")
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0 or not result.stdout.strip():
        pytest.skip(f"needs an NVIDIA GPU, and nvidia-smi finds none: {result.stdout.strip()}")
    rows = [line.split(", ") for line in result.stdout.splitlines()]
    return [tuple(None if value.startswith("[") else value for value in row) for row in rows]


def test_inventory_of_real_gpus_matches_nvidia_smi(sample):
    expected = nvidia_smi("index", "uuid", "name", "pci.bus_id", "driver_version")
    taken = sample()
    assert taken.error is None
    assert [
        (str(gpu.index), gpu.uuid, gpu.model, gpu.pci_bus_id, taken.driver_version) for gpu in taken.gpus
    ] == expected


def test_readings_of_real_gpus_match_nvidia_smi_in_presence_and_scale(sample):
    expected = nvidia_smi("memory.total", "temperature.gpu", "power.draw", "utilization.gpu")
    taken = sample()
    for gpu, reading, (mib, celsius, watts, percent) in zip(taken.gpus, taken.readings, expected, strict=True):
        if mib is not None:
            assert gpu.memory_bytes == pytest.approx(int(mib) * MIB, abs=MIB)
            assert 0 <= reading.memory_used_bytes <= gpu.memory_bytes
        if celsius is not None:
            assert reading.temperature_celsius == pytest.approx(float(celsius), abs=15)
        if watts is not None:
            assert 0 < reading.power_watts < 3000
        if percent is not None:
            assert 0 <= reading.utilization <= 1


def test_health_readings_of_real_gpus_match_nvidia_smi(sample):
    expected = nvidia_smi("ecc.errors.uncorrected.volatile.total")
    for reading, (errors,) in zip(sample().readings, expected, strict=True):
        assert reading.uncorrected_ecc_errors == (None if errors is None else int(errors))
        assert reading.recovery_action in (None, *range(8))


def test_topology_of_real_gpus_matches_nvidia_smi(sample):
    count = len(nvidia_smi("uuid"))
    matrix = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, check=True).stdout
    rows = [line.split()[1:] for line in matrix.splitlines() if re.match(r"GPU\d", line)]
    levels = {"PIX": 10, "PXB": 20, "PHB": 30, "NODE": 40, "SYS": 50}
    for gpu, row in zip(sample().gpus, rows, strict=True):
        for other, cell in enumerate(row[:count]):
            if cell.startswith("NV"):
                assert gpu.nvlinks[other] == int(cell[2:])
            elif other != gpu.index:
                assert gpu.pcie_distances[other] == levels[cell]
                assert not gpu.nvlinks or gpu.nvlinks[other] == 0
        affinity = next((cell for cell in row[count:] if cell not in (*levels, "X")), "N/A")  # After the NICs.
        assert affinity in (gpu.cpus, "N/A")


def test_real_gpus_can_be_watched_for_xids_without_blocking_a_sample():
    nvidia_smi("uuid")
    result = subprocess.run([sys.executable, "-c", WATCH_EVERY_GPU], capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stderr
    assert "failed" not in result.stdout
