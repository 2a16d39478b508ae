"""Which of this host's addresses others should use. Finding out sends no packet."""

import socket
from pathlib import Path

import psutil

from nodeagent.errors import RefusedError
from nodeagent.model.net import is_loopback

_LOOPBACK = "127.0.0.2"  # Not 127.0.0.1, which Ray would replace with the host's outside address.


def own_address() -> str:
    """That of the interface with the default route, or else the only one that there is."""
    addresses = {
        interface: entry.address
        for interface, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and not is_loopback(entry.address)
    }
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = [(int(route[6]), route[0]) for route in routes if route[1] == route[7] == "00000000"]
    for _metric, interface in sorted(defaults):
        if interface in addresses:
            return addresses[interface]
    if len(addresses) == 1:
        return addresses.popitem()[1]
    found = ", ".join(sorted(addresses.values())) or "only loopback"
    raise RefusedError(f"cannot tell how others reach this host, which has {found}", hint="--address")


def address_towards(endpoint: str) -> str:
    if is_loopback(endpoint):
        return _LOOPBACK
    host, _, port = endpoint.rpartition(":")
    try:
        family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address: str = probe.getsockname()[0]
    except OSError as error:
        raise RefusedError(f"this host has no route to {host}: {error.strerror}") from None
    return own_address() if is_loopback(address) else address  # Debian resolves a host's own name to 127.0.1.1.


def check_own(address: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        raise RefusedError(f"{address} is not an address of this host", hint="one that `ip address` lists") from None
