"""A host with NVIDIA GPUs, as the real pynvml sees it: a stand-in library, and the state file that drives it."""

import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("nvml_stand_in.c")
DEVICE_CALLS = re.findall(r"^int (nvmlDevice\w+)\(Device ", SOURCE.read_text(), re.MULTILINE)
HANDLE_CALL = "nvmlDeviceGetHandleByIndex_v2"
WAIT_CALL = "nvmlEventSetWait_v2"
MEMORY_CALLS = ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"]

NOT_SUPPORTED = 3
NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
DRIVER_MISMATCH = 18
UNKNOWN = 999

HOST = -1
MIB = 2**20
NOT_AVAILABLE = 2**64 - 1

DATA_CENTER_CARD = {"name": "NVIDIA H100 80GB HBM3", "total": 81559 * MIB}
CONSUMER_CARD = {
    "name": "NVIDIA GeForce RTX 4090",
    "total": 24564 * MIB,
    **dict.fromkeys(["nvmlDeviceGetMigMode", "nvmlDeviceGetTotalEccErrors", "nvmlDeviceGetPowerUsage"], NOT_SUPPORTED),
    **dict.fromkeys(["nvmlDeviceGetRemappedRows", "field_error"], NOT_SUPPORTED),
}
MIG_MODE = {"mig": 1, "nvmlDeviceGetUtilizationRates": NOT_SUPPORTED, **dict.fromkeys(MEMORY_CALLS, NO_PERMISSION)}

TO_GPU, TO_SWITCH, TO_UNKNOWN = 0, 2, 255
DGX_1_LINKS = [  # As published, and as `nvidia-smi topo -m` shows them.
    [int(count) for count in row]
    for row in ("01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120")
]


def dgx_1_distance(one, other):
    return 0 if one == other else 10 if one // 2 == other // 2 else 30 if one // 4 == other // 4 else 50


def bus_id(slot):
    return f"0000ABCD:{slot + 1:02X}:00.0"  # A domain that the real host's sysfs will not have.


def wiring(links=(), distances=(), cpus=()):
    """One GPU's `values`. Each link is the type of device at its other end, and that one's bus id."""
    mask = sum(1 << cpu for cpu in cpus)
    words = [mask >> shift & 2**64 - 1 for shift in range(0, mask.bit_length(), 64)]
    return {
        "links": len(links),
        **_numbered("link_type", [kind for kind, _ in links]),
        **_numbered("link_end", [end for _, end in links]),
        **_numbered("distance", distances),
        "cpu_words": len(words),
        **_numbered("cpu_words", words),
    }


class Nvml:
    """The GPUs that a process started with `env` finds. `set` changes them, also under a running process."""

    def __init__(self, library, folder):
        self._state = folder / "state"
        self._xids = folder / "state.xids"
        self._xids.touch()
        self._all_uuids = [f"GPU-{uuid.uuid4()}" for _ in range(16)]
        search_path = os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"LD_LIBRARY_PATH": search_path, "NVML_STAND_IN_STATE": str(self._state)}
        self.set()

    def set(
        self,
        gpus=2,
        *,
        consumer=False,
        mig=(),
        lost=(),
        forbidden=(),
        removed=(),
        processes=None,
        graphics=None,
        values=None,
        errors=None,
        init_error=None,
        hang=False,
        late_wakeups=False,
        noisy=False,
    ):
        """Replaces the whole state. GPUs are named by their position in `uuids`.

        A `lost` or `forbidden` GPU is still counted; a `removed` one is not, so those after it move up.
        `processes` and `graphics` are {GPU: {pid: bytes or None}}. `values` is {GPU: {key of the state: value}}, as in
        {0: {"ecc_errors": 1}}. `errors` is {NVML function: code}, for every GPU.
        `hang` blocks each call but the wait for events until it is unset; `late_wakeups` blocks a wait that has taken
        its event. `noisy` makes each call print on stdout.
        """
        self.uuids = self._all_uuids[:gpus]
        present = [slot for slot in range(gpus) if slot not in removed]
        host = {"driver": "580.65.06", "count": len(present), "hang": int(hang), "noisy": int(noisy)}
        host["late_wakeups"] = int(late_wakeups)
        state = {HOST: host | _numbered("slot", present) | {"nvmlInitWithFlags": init_error or 0} | (errors or {})}
        for slot in range(gpus):
            card = self._card(slot, (processes or {}).get(slot, {}), (graphics or {}).get(slot, {}))
            card |= CONSUMER_CARD if consumer else DATA_CENTER_CARD
            if slot in mig:
                card |= MIG_MODE
            if slot in forbidden:
                card |= dict.fromkeys([HANDLE_CALL, *DEVICE_CALLS], NO_PERMISSION)
            if slot in lost or slot in removed:
                card |= dict.fromkeys([HANDLE_CALL, WAIT_CALL, *DEVICE_CALLS], GPU_IS_LOST)
            state[slot] = card | (values or {}).get(slot, {}) | (errors or {})
        draft = self._state.with_suffix(".draft")
        draft.write_text("".join(f"{slot} {key} {value}\n" for slot in state for key, value in state[slot].items()))
        draft.replace(self._state)

    def raise_xids(self, gpu, *codes):
        with self._xids.open("a") as xids:
            xids.write("".join(f"{gpu} {code}\n" for code in codes))

    def hung_pids(self):
        """Every process that has blocked in a call so far."""
        return {int(mark.suffix[1:]) for mark in self._state.parent.glob("state.hung.*")}

    def _card(self, slot, processes, graphics):
        return {
            "uuid": self.uuids[slot],
            "bus_id": bus_id(slot),
            "reserved": 512 * MIB,
            "used": sum(filter(None, (processes | graphics).values())),
            "percent": 87 if processes else 0,
            "milliwatts": 71_500,
            "celsius": 30 + slot,
            "ecc_errors": 0,
            **_process_list("compute", processes),
            **_process_list("graphics", graphics),
        }


def _process_list(name, processes):
    items = [item for pid, used in processes.items() for item in (pid, NOT_AVAILABLE if used is None else used)]
    return {name: len(processes)} | _numbered(name, items)


def _numbered(name, values):
    return {f"{name}.{position}": value for position, value in enumerate(values)}


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the NVML stand-in needs a C compiler, and there is no cc on PATH")
    library = tmp_path_factory.mktemp("nvml-library") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, SOURCE], check=True)
    return library


@pytest.fixture
def nvml(nvml_library, tmp_path_factory):
    """Two idle H100s, with UUIDs that no other test has."""
    return Nvml(nvml_library, tmp_path_factory.mktemp("nvml"))
