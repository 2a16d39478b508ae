"""What a GPU's errors and readings mean for the jobs on it.

The classes of Xids follow NVIDIA's Xid catalogue. In doubt a verdict is not fatal: a job that the fault has really hit
crashes by itself, while one that we stop for nothing loses hours.
"""

from dataclasses import dataclass

from nodeagent.model.gpu import GpuProcess, GpuReading, Xid


@dataclass(frozen=True)
class Verdict:
    """Keeps new jobs off a GPU."""

    reason: str  # Names neither the GPU nor its node.
    fatal: bool  # Whether the job that holds the GPU cannot go on, and is stopped.


# The driver's own verdicts, by recovery action. Only a reset calls for the end of every process on the GPU. A reboot is
# about the host, so it does not show that this GPU's job was hit.
_NO_ACTION = 0
_ACTIONS = {
    1: Verdict("the driver asks for a reset of the GPU", fatal=True),
    2: Verdict("the driver asks for a reboot of the host", fatal=False),
    3: Verdict("the driver asks for peer-to-peer traffic to end; drain the host", fatal=False),
    4: Verdict("the driver asks for a reset of the GPU once its work is done", fatal=False),
    5: Verdict("the driver asks for its IMEX domain to be recovered", fatal=False),
    6: Verdict("the driver asks for a reset of the GPU's bus", fatal=True),
    7: Verdict("the driver asks for a reboot of the system", fatal=False),
}

# 94 is a memory error that was contained in one process, and 63 a row remap that waits for the next reset.
_APPLICATION_XIDS = frozenset(
    {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89, 94}
    | {*range(96, 106), *range(126, 136), 139}
)
_HARMLESS_XIDS = frozenset({37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161})

# No work survives these.
_FATAL_XIDS = {
    79: "it has fallen off the bus; reboot the host",
    95: "a memory error could not be contained; reset the GPU",
}
# The GPU has stopped, and its job would hang. They are fatal unless the driver says that it needs no recovery.
_HALTING_XIDS = {
    46: "it has stopped processing; reset the GPU",
    62: "its micro-controller has halted; reset the GPU",
    110: "it has had a security fault; reset the GPU",
    119: "its system processor (GSP) does not answer; reset the GPU",
    120: "its system processor (GSP) has failed; reset the GPU",
    140: "it could not recover from a memory error; reset the GPU",
    143: "it could not be initialized; reset the GPU",
    151: "its key rotation has failed; reboot the virtual machine",
    158: "it has had a fatal timeout; reset the GPU",
}
# The hardware needs care, but its job may never notice. They are fatal only if the driver's recovery action is.
_DRAINING_XIDS = {
    48: "it has had a double-bit memory error; reset the GPU",
    54: "its auxiliary power is not connected; check the cables",
    64: "it could not retire faulty memory; reset the GPU, and replace it if that recurs",
    74: "an NVLink has failed; reset the GPU, and have its links checked if that recurs",
    78: "its vGPU could not start; update the driver",
    136: "a link could not be trained; reset the GPU",
    142: "a video encoder has failed; contact the vendor",
    155: "an NVLink was taken down; reset the GPU",
    156: "it has retired a faulty unit; reset the GPU",
}

_GIB = 2**30
_IDLE_BYTES = 1 * _GIB  # An old driver counts its own reserve, about 0.5 GiB on an H100, as used.
_DISPLAY_BYTES = 2 * _GIB  # Room for a desktop with a browser.
_MAX_NAMED = 3


def is_benign(code: int) -> bool:
    """Whether an Xid is an application's, or does no harm, whatever the driver's recovery action."""
    return code in _APPLICATION_XIDS or code in _HARMLESS_XIDS


def judge_xid(xid: Xid) -> Verdict | None:
    """None if the GPU is fit for new jobs."""
    if is_benign(xid.code):
        return None
    driver = _judge_action(xid.recovery_action)
    if xid.code in _FATAL_XIDS:
        reason, fatal = _FATAL_XIDS[xid.code], True
    elif xid.code in _HALTING_XIDS:
        reason, fatal = _HALTING_XIDS[xid.code], xid.recovery_action != _NO_ACTION
    elif xid.code in _DRAINING_XIDS:
        reason, fatal = _DRAINING_XIDS[xid.code], driver is not None and driver.fatal
    elif driver is not None:
        reason, fatal = driver.reason, driver.fatal
    else:
        return None
    return Verdict(f"Xid {xid.code}: {reason}", fatal)


def judge_reading(reading: GpuReading, accepted_ecc_errors: int) -> Verdict | None:
    """The gravest fault that a reading shows. An admin has seen `accepted_ecc_errors`, and resumed the GPU."""
    driver = _judge_action(reading.recovery_action)
    if driver is not None and driver.fatal:
        return driver
    if reading.remap_failed:
        return Verdict("it could not remap a faulty row of its memory; have the GPU replaced", fatal=False)
    # Never fatal: the count includes contained errors, which end only the process that they hit.
    if (count := reading.uncorrected_ecc_errors or 0) > accepted_ecc_errors:
        errors = "error" if count == 1 else "errors"
        return Verdict(f"{count} uncorrected ECC {errors} since the driver was loaded; reset the GPU", fatal=False)
    return driver


def foreign_use(reading: GpuReading) -> str | None:
    """Who is using a GPU that none of our attempts holds. None if it is idle, or only drives a display."""
    listed_bytes = sum(process.memory_bytes or 0 for process in reading.processes)
    unlisted_bytes = max((reading.memory_used_bytes or 0) - listed_bytes, 0)
    # A process that computes counts at any size: it may be about to load its model.
    users = [process for process in reading.processes if not process.graphics]
    if not users and listed_bytes + unlisted_bytes <= (_DISPLAY_BYTES if reading.processes else _IDLE_BYTES):
        return None
    if not users and unlisted_bytes > max(listed_bytes, _IDLE_BYTES):
        return f"{_size(unlisted_bytes)} is in use by no visible process: one in a container, or one that just ended"

    users = sorted(users or reading.processes, key=lambda process: (-_gib(process.memory_bytes or 0), process.pid))
    more = f" and {len(users) - _MAX_NAMED} more" if len(users) > _MAX_NAMED else ""
    return f"in use by {', '.join(map(_described, users[:_MAX_NAMED]))}{more}"


def _judge_action(action: int | None) -> Verdict | None:
    if action is None or action == _NO_ACTION:
        return None
    return _ACTIONS.get(action, Verdict(f"the driver asks for recovery action {action}; see nvidia-smi -q", False))


def _described(process: GpuProcess) -> str:
    memory = "" if process.memory_bytes is None else f", {_size(process.memory_bytes)}"
    return f"{process.user or 'an unknown user'} (pid {process.pid}{memory})"


def _size(size_bytes: int) -> str:
    """Coarse, as each change of the text is news to the coordinator."""
    return f"{gib} GiB" if (gib := _gib(size_bytes)) else "under 1 GiB"


def _gib(size_bytes: int) -> int:
    return round(size_bytes / _GIB) if size_bytes >= _GIB else 0
