"""The NVIDIA driver, and the GPUs' persistence mode and clocks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nodeagent.doctor.subject import Check, Subject
from nodeagent.gpus.health import judge_reading
from nodeagent.gpus.nvml import NvmlReader
from nodeagent.gpus.tuning import Tuning, read_tunings
from nodeagent.model.gpu import Gpu, GpuSample, Xid
from nodeagent.model.status import Finding
from nodeagent.model.units import counted

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_LOOK = "check nvidia-smi and the kernel log"


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    """An agent's own view comes first: it has heard the Xids, and knows when the driver is best left alone."""
    if known := subject.inventory:
        sample = GpuSample(known.gpus, (), known.driver_version, known.problem)
        faults = {fault.uuid: fault.reason for fault in known.faults}
    else:
        sample = NvmlReader(_Deaf()).read()
        faults = {each.uuid: verdict.reason for each in sample.readings if (verdict := judge_reading(each, 0))}

    if sample.error:
        yield check.failure(*_with_fix(sample.error))
        return
    if known and known.simulated:
        yield check.ok(counted(len(sample.gpus), "simulated GPU"))
        yield from _unfit(check, sample.gpus, faults)
        return
    if sample.driver_version is None:
        yield _no_driver(check)
        return

    models = ", ".join(f"{count} x {model}" for model, count in Counter(gpu.model for gpu in sample.gpus).items())
    yield check.ok(f"{sample.driver_version}, with {models or 'no GPUs'}")
    yield from _unfit(check, sample.gpus, faults)
    tunings = {each.uuid: each for each in read_tunings()}
    if None in tunings and not known:  # an agent may have been denied the others on purpose
        yield check.failure("the driver counts a GPU that is lost, or that this user cannot open", _LOOK)
    if by_index := {gpu.index: tunings[gpu.uuid] for gpu in sample.gpus if gpu.uuid in tunings}:
        yield _persistence(replace(check, name="persistence"), by_index)
        yield _clocks(replace(check, name="clocks"), by_index)


def _no_driver(check: Check) -> Finding:
    cards = sum(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )
    fix = "install and load NVIDIA's driver; start a container with --gpus all"
    if cards:
        return check.failure(f"the host has {counted(cards, 'NVIDIA GPU')}, and no driver is loaded", fix)
    return check.warning("the host has no NVIDIA GPU or driver", "use it for jobs with --gpus 0, or with --simulate")


def _unfit(check: Check, gpus: Sequence[Gpu], faults: Mapping[str, str]) -> Iterator[Finding]:
    for gpu in gpus:
        if fault := faults.get(gpu.uuid):
            detail, fix = _with_fix(fault)
            yield check.failure(f"GPU {gpu.index}: {detail}", f"{fix}; then nodeagent resume {check.node}:{gpu.uuid}")
        elif gpu.unusable:
            yield check.failure(*_with_fix(gpu.unusable))


def _persistence(check: Check, tunings: Mapping[int, Tuning]) -> Finding:
    if off := [index for index, each in tunings.items() if each.persistent is False]:
        detail = f"off on {_named(off)}, so jobs may wait for the driver to start"
        return check.warning(detail, "sudo nvidia-smi -pm 1; to outlast a reboot, have nvidia-persistenced set it")
    return check.ok("on" if any(each.persistent for each in tunings.values()) else "not reported by these GPUs")


def _clocks(check: Check, tunings: Mapping[int, Tuning]) -> Finding:
    slowed = [
        f"GPU {index} is slowed by {' and '.join(each.slowed_by)}" for index, each in tunings.items() if each.slowed_by
    ]
    if slowed:
        return check.failure("; ".join(slowed), "check cooling and power; see nvidia-smi -q -d PERFORMANCE,TEMPERATURE")
    reported = any(each.slowed_by is not None for each in tunings.values())
    return check.ok("no GPU is slowed by heat or a power fault" if reported else "not reported by these GPUs")


def _with_fix(sentence: str) -> tuple[str, str]:
    """Split one of the sampler's sentences, which give the next step after a semicolon."""
    detail, _, fix = sentence.partition("; ")
    return detail, fix or _LOOK


def _named(indexes: Iterable[int]) -> str:
    return f"GPU {', '.join(map(str, indexes))}"


class _Deaf:
    """A listener for a reader that takes a single sample."""

    def xid(self, xid: Xid) -> None:
        pass

    def suspect(self) -> None:
        pass
