"""The host's InfiniBand and RoCE ports, as the kernel lists them in sysfs."""

from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys/class/infiniband")


@dataclass(frozen=True, order=True)
class Port:
    device: str  # such as mlx5_0
    port: int
    state: str  # the kernel's word: DOWN, INIT, ARMED, ACTIVE, ACTIVE_DEFER; UNKNOWN if it cannot be read

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


def ports(root: Path = SYSFS) -> list[Port]:
    """Return every port, by device and number. A host without such adapters has none."""
    folders = (folder for folder in root.glob("*/ports/*") if folder.name.isdecimal())
    return sorted(Port(folder.parent.parent.name, int(folder.name), _state(folder)) for folder in folders)


def _state(folder: Path) -> str:
    try:
        return (folder / "state").read_text().rpartition(":")[2].strip()  # "4: ACTIVE"
    except OSError:  # the adapter is being reset or removed
        return "UNKNOWN"
