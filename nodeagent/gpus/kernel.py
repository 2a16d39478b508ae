"""What Linux knows about a GPU's surroundings, and NVML does not."""

import os
import pwd
from functools import cache

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # A constant of the kernel: PROC_PID_INIT_INO.


def numa_node(pci_bus_id: str, devices: str = "/sys/bus/pci/devices") -> int | None:
    """The NUMA node nearest to a device, given its bus id as NVML writes it."""
    domain, _, rest = pci_bus_id.partition(":")
    try:
        # NVML pads the domain to eight digits and uses upper case; sysfs has four, in lower case.
        with open(f"{devices}/{int(domain, 16):04x}:{rest.lower()}/numa_node") as file:
            node = int(file.read())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def user_of(pid: int, proc: str = "/proc") -> str | None:
    """Who runs a process that NVML lists. In a container its pid may be the host's, and someone else's here."""
    try:
        if os.readlink(f"{proc}/self/ns/pid") != _HOST_PID_NAMESPACE:
            return None
        with open(f"{proc}/{pid}/status", "rb") as file:
            return next((_user_name(int(line.split()[1])) for line in file if line.startswith(b"Uid:")), None)
    except OSError:
        return None


@cache  # The answer may come from a directory server.
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
