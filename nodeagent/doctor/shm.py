"""Room in /dev/shm, which NCCL, PyTorch's data loaders and Ray's object store all use."""

import os
from collections.abc import Iterator

from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding
from nodeagent.model.units import format_size

NEEDED = 1 << 30  # a floor for NCCL between a host's GPUs; data loaders may want far more
FIX = "free or enlarge it: sudo mount -o remount,size=50% /dev/shm, or --shm-size=16g for Docker"


def free_bytes() -> int:
    try:
        found = os.statvfs("/dev/shm")
    except OSError:  # some sandboxes have none
        return 0
    return found.f_frsize * found.f_bavail


def shortage(node: str, free: int, needed: int = NEEDED, by: str = "NCCL and data loaders") -> str:
    return f"{node} has {format_size(free)} free in /dev/shm, and {format_size(needed)} is needed for {by}"


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    if (free := free_bytes()) < NEEDED:
        yield check.failure(shortage(subject.name, free), FIX)
    else:
        yield check.ok(f"{format_size(free)} free in /dev/shm")
