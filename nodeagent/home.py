"""Where a user's own files are: under NODEAGENT_HOME, or else where XDG puts them."""

import os
import pwd
import stat
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import RefusedError

_NETWORK_FILESYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.glusterfs"}


@dataclass(frozen=True)
class Home:
    config: Path
    data: Path  # What jobs produced. Never collected as garbage.
    state: Path  # Local to this host.
    cache: Path  # Local to this host.

    @classmethod
    def current(cls) -> "Home":
        if moved := os.environ.get("NODEAGENT_HOME"):
            root = Path(os.path.expanduser(moved)).absolute()
            return cls(config=root, data=root, state=root / "state", cache=root / "cache")
        return cls(
            config=_xdg("CONFIG", ".config"),
            data=_xdg("DATA", ".local/share"),
            state=_on_this_host(_xdg("STATE", ".local/state"), "state"),
            cache=_on_this_host(_xdg("CACHE", ".cache"), "cache"),
        )

    @property
    def config_file(self) -> Path:
        return self.config / "config.toml"

    @property
    def login_file(self) -> Path:
        return self.config / "login.json"

    @property
    def outputs(self) -> Path:
        return self.data / "outputs"

    @property
    def local_fleet(self) -> Path:
        return self.state / "local"

    @property
    def uv_cache(self) -> Path:
        return self.cache / "uv"

    def node_cache(self, simulated_node: str | None = None) -> Path:
        """Simulated nodes share a disk, but each builds its own venvs, as real ones do."""
        return self.cache / "simulated" / simulated_node if simulated_node else self.cache

    def venvs(self) -> Path:
        return self.node_cache() / "venvs"


def host_name() -> str:
    return os.uname().nodename


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run as a uid that has no name.
        return str(os.getuid())


def private_folder(path: Path) -> Path:
    """Makes a folder for this user alone, in a place where others can write, or checks that it already is one."""
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RefusedError(f"{path} is not a private folder of this user", hint="have its owner remove it")
    return path


def on_a_network_filesystem(path: Path) -> bool:
    resolved = path.resolve()
    mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    above = [(point, kind) for point, kind in reversed(mounts) if resolved.is_relative_to(point)]
    return bool(above) and max(above, key=lambda mount: len(mount[0]))[1] in _NETWORK_FILESYSTEMS


def _xdg(kind: str, default: str) -> Path:
    chosen = Path(os.environ.get(f"XDG_{kind}_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / default) / "nodeagent"


def _on_this_host(path: Path, name: str) -> Path:
    """A home on NFS is shared by every host: their pids, locks, databases and venvs must not meet there."""
    if on_a_network_filesystem(path):
        return private_folder(Path(f"/var/tmp/nodeagent-{os.getuid()}")) / name
    return path
