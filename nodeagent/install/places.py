"""Where an installed daemon's files are: the system's folders for root, and the user's own for anyone else."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from nodeagent.home import Home
from nodeagent.statedir import StateDir

Role = Literal["coordinator", "agent"]


@dataclass(frozen=True)
class Places:
    role: Role
    system: bool  # Whether this is the host's own installation, which root makes.
    config: Path
    state: StateDir
    cache: Path
    log: Path  # Only where there is no journal.

    @classmethod
    def of(cls, role: Role) -> Self:
        if os.geteuid() == 0:
            config, log = Path(f"/etc/nodeagent/{role}.toml"), Path(f"/var/log/nodeagent/{role}.log")
            return cls(
                role, True, config, StateDir(Path("/var/lib/nodeagent", role)), Path("/var/cache/nodeagent"), log
            )
        home = Home.current()
        folder = home.state / "installed"  # The config too: it is about this host, and a home may be shared by many.
        return cls(role, False, folder / f"{role}.toml", StateDir(folder / role), home.cache, folder / f"{role}.log")

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.role, "--config", str(self.config)
