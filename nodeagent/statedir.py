"""A daemon's private folder: its lock, its tokens, and the file that says where it listens."""

import fcntl
import os
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import RefusedError
from nodeagent.model import codec

FLOCK = struct.Struct("hhqqi4x")  # fcntl's struct flock: kind, whence, start, length, pid.


@dataclass(frozen=True)
class Endpoints:
    grpc: str
    agents: str | None = None  # The coordinator's port for agents.
    url: str | None = None
    metrics: str | None = None  # A URL.


def write_atomically(path: Path, text: str, *, durable: bool = False) -> None:
    """Readers see the old text or the new, and only this user can read either."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "w") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)
    if durable:
        sync(path.parent)


def sync(*paths: Path) -> None:
    """Waits until these files, or these folders' entries, would survive a power cut."""
    for path in paths:
        with suppress(OSError):  # It has been removed since, or its file system cannot do this.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def sync_in_background(*paths: Path) -> None:
    """For a caller that cannot wait: behind a checkpoint, a sync takes seconds."""
    threading.Thread(target=sync, args=paths, daemon=True).start()


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def tls(self) -> Path:
        return self.path / "tls"

    @property
    def faults(self) -> Path:
        """Where a simulated node's made-up faults are injected."""
        return self.path / "faults"

    def claim(self, daemon: str) -> None:
        """Makes the folder, and holds it until this process ends."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise RefusedError(
                f"another {daemon}, pid {self.owner()}, is using {self.path}", hint="another --state-dir"
            ) from None

    def owner(self) -> int | None:
        """The pid of the daemon that holds the folder. The kernel's word, so never a stale or reused one."""
        try:
            with (self.path / "lock").open() as file:
                answer = fcntl.fcntl(file, fcntl.F_GETLK, FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        except FileNotFoundError:
            return None
        kind, _, _, _, pid = FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else int(pid)

    def secret(self, name: str) -> str:
        """A random value, made on first use and kept."""
        path = self.path / name
        if not path.exists():
            write_atomically(path, os.urandom(24).hex() + "\n", durable=True)
        return path.read_text().strip()

    def publish(self, endpoints: Endpoints) -> None:
        write_atomically(self.path / "endpoints.json", codec.dumps(endpoints))

    def retract(self) -> None:
        """Says that the daemon is not coming back, so that nobody waits for it."""
        (self.path / "endpoints.json").unlink(missing_ok=True)

    def endpoints(self) -> Endpoints | None:
        """Where the daemon listens or, if it is down, last listened."""
        try:
            return codec.loads(Endpoints, (self.path / "endpoints.json").read_text())
        except (FileNotFoundError, ValueError):
            return None
