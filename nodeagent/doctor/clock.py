"""Whether the host's time is kept in sync, by the kernel's account, whichever daemon does it."""

import ctypes
import os
from collections.abc import Iterator

from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding

# The kernel's bound on the error grows to this many microseconds while nobody corrects the clock. timedatectl goes by
# it too, and not by STA_UNSYNC, which a daemon may set only to keep the kernel off the hardware clock.
_UNSYNCHRONIZED = 16_000_000


class _Timex(ctypes.Structure):
    """The start of `struct timex`, and room for the rest. With no `modes`, adjtimex(2) changes nothing."""

    _fields_ = (
        ("modes", ctypes.c_uint),
        ("offset", ctypes.c_long),
        ("freq", ctypes.c_long),
        ("maxerror", ctypes.c_long),
        ("rest", ctypes.c_byte * 256),
    )


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    state = _Timex()
    if ctypes.CDLL(None, use_errno=True).adjtimex(ctypes.byref(state)) < 0:
        why = os.strerror(ctypes.get_errno())
        yield check.warning(f"the kernel does not say whether the clock is in sync: {why}", "timedatectl, on the host")
    elif state.maxerror >= _UNSYNCHRONIZED:
        detail = "the clock is not kept in sync, and certificates and the order of logs depend on it"
        yield check.warning(detail, "sudo timedatectl set-ntp true, or install chrony")
    else:
        yield check.ok(f"in sync, to within {state.maxerror / 1000:.0f} ms")
