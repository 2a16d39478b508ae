"""Host-wide locks on GPUs and ports, which hold between fleets, embedded runs and Unix users.

Each is one byte of one empty file. The kernel drops a lock when its last holder dies, so none can go stale.
"""

import fcntl
import os
import socket
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from nodeagent.statedir import FLOCK

_POOLS = ((20000, 29399), (2000, 4999))  # Clear of Ray's default worker ports, and of torchrun's 29400 and 29500.


class Leases:
    """The locks belong to the open file, so a process and its forks hold them together."""

    def __init__(self) -> None:
        self._fd = _open_lock_file()

    def close(self) -> None:
        os.close(self._fd)

    def take_gpu(self, uuid: str) -> bool:
        return self._set(fcntl.F_WRLCK, _gpu_byte(uuid))

    def take_ports(self, count: int, pool: tuple[int, int]) -> list[int]:
        """Up to `count` ports that nobody has leased, and that nothing else is using."""
        ports: list[int] = []
        for port in range(pool[0], pool[1] + 1):
            if len(ports) == count:
                break
            if self._set(fcntl.F_WRLCK, port):
                if _is_unused(port):
                    ports.append(port)
                else:
                    self._set(fcntl.F_UNLCK, port)
        return ports

    def release(self) -> None:
        self._set(fcntl.F_UNLCK, 0, length=0)

    def held_elsewhere(self, uuids: Iterable[str]) -> frozenset[str]:
        """Asks without locking, so that no probe can turn a job away."""

        def is_held(uuid: str) -> bool:
            answer = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, FLOCK.pack(fcntl.F_WRLCK, 0, _gpu_byte(uuid), 1, 0))
            return bool(FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

        return frozenset(filter(is_held, uuids))

    def _set(self, kind: int, byte: int, length: int = 1) -> bool:
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, FLOCK.pack(kind, 0, byte, length, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True


def locked_gpus(uuids: Iterable[str]) -> frozenset[str]:
    with suppress(OSError), closing(Leases()) as leases:  # A user who spoils the file fails attempts, not the agent.
        return leases.held_elsewhere(uuids)
    return frozenset()


def default_pool() -> tuple[int, int]:
    """Outside the range from which the kernel gives ports to outgoing connections, which no lease could stop."""
    with suppress(OSError):
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        return next((pool for pool in _POOLS if pool[1] < low or pool[0] > high), _POOLS[0])
    return _POOLS[0]


def _gpu_byte(uuid: str) -> int:
    """Past the ports. Every release on a host must compute the same."""
    raw = uuid.encode()
    return 1 << 61 | (zlib.crc32(raw[::-1]) >> 4) << 32 | zlib.crc32(raw)


def _open_lock_file() -> int:
    folder = os.environ.get("NODEAGENT_LOCK_DIR")
    if not folder:  # By the folder's mode, not by our own rights: root and users must choose the same.
        folder = "/run/lock" if os.path.isdir("/run/lock") and os.stat("/run/lock").st_mode & 0o002 else "/tmp"
    path = Path(folder, "nodeagent.leases")
    if not os.path.lexists(path):
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        descriptor = os.open(draft, os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(descriptor, 0o666)
        os.close(descriptor)
        with suppress(FileExistsError):
            os.link(draft, path)  # Other users never see it with a narrower mode.
        draft.unlink()
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # systemd-tmpfiles spares a file that is so held.
    return descriptor


def _is_unused(port: int) -> bool:
    """Binding the wildcard address conflicts with a socket on any address. Nothing listens here."""
    try:
        probe = socket.socket(socket.AF_INET6)
        probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        probe = socket.socket()
    with probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
