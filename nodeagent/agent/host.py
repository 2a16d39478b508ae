"""What the agent finds out about its host, apart from the GPUs."""

import ipaddress
import resource
import socket

import psutil

from nodeagent.gpus.simulated import Simulation
from nodeagent.model.node import Inventory

_MIN_OPEN_FILES = 8192


def inspect_host(name: str, address: str, simulation: Simulation | None) -> Inventory:
    cpus = simulation.cpus if simulation else len(psutil.Process().cpu_affinity() or ()) or 1
    memory = simulation.memory_bytes if simulation else psutil.virtual_memory().total
    simulated = simulation is not None
    return Inventory(
        name, address, cpus * 1000, memory, simulated=simulated, warning=_warning(), runs_groups=True, takes_visits=True
    )


def interface_variables(address: str) -> dict[str, str]:
    """Point NCCL and Gloo at the interface that has the node's address. Left alone, they guess."""
    wanted = ipaddress.ip_address(address)
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                found = ipaddress.ip_address(entry.address.partition("%")[0])
                if found == wanted or (found.is_loopback and wanted.is_loopback):
                    return {"NCCL_SOCKET_IFNAME": interface, "GLOO_SOCKET_IFNAME": interface}
    return {}


def _warning() -> str | None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard >= _MIN_OPEN_FILES:
        return None
    return f"the hard limit on open files is {hard}, and Ray and NCCL can need {_MIN_OPEN_FILES}; raise `ulimit -Hn`"
