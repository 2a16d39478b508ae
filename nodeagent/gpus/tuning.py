"""What makes a working GPU slow, from NVML. Only the doctor asks, and any call here may block for ever."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

# Idleness, application clocks and the software power cap lower the clocks too, but in normal use.
_SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "the power brake",
}


@dataclass(frozen=True)
class Tuning:
    """One GPU's. What the card or the driver does not report is None."""

    uuid: str | None
    persistent: bool | None = None
    slowed_by: tuple[str, ...] | None = None


def read_tunings() -> list[Tuning]:
    """Return one for each GPU that the driver counts, with no UUID for one that cannot be opened."""
    _ask(pynvml.nvmlInit)
    return [_read(index) for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0)]


def _read(index: int) -> Tuning:
    if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return Tuning(None)
    mode = _ask(pynvml.nvmlDeviceGetPersistenceMode, handle)
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # older drivers have only the earlier name
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return Tuning(
        _ask(pynvml.nvmlDeviceGetUUID, handle),
        persistent=None if mode is None else mode == pynvml.NVML_FEATURE_ENABLED,
        slowed_by=None if reasons is None else tuple(sorted({why for bit, why in _SLOWDOWNS.items() if reasons & bit})),
    )


def _ask(call: Callable[..., Any], *args: object) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None
