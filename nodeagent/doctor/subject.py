"""What a check is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeagent.model.node import Inventory
from nodeagent.model.status import Finding, Severity

PATIENCE = 10.0  # seconds for each check but the GPUs'


@dataclass(frozen=True)
class Subject:
    """The node under examination. It travels on a command line, so it holds no secret."""

    name: str
    folders: tuple[str, ...]  # for state and caches
    min_free_disk: int
    gpu_timeout: float
    uv: str | None = None  # the one that NODEAGENT_UV names
    shared: bool = False  # whether jobs run as other users than the agent's
    inventory: Inventory | None = None  # what its agent knows, if it is the agent that asks
    peers: Mapping[str, str] = field(default_factory=dict)  # by name, an ADDRESS:PORT that listens


@dataclass(frozen=True)
class Check:
    """Words the findings of one check on one node. Whatever is not in order comes with its fix."""

    node: str
    name: str

    def ok(self, detail: str) -> Finding:
        return Finding(self.node, self.name, Severity.OK, detail)

    def warning(self, detail: str, fix: str) -> Finding:
        return Finding(self.node, self.name, Severity.WARNING, detail, fix)

    def failure(self, detail: str, fix: str) -> Finding:
        return Finding(self.node, self.name, Severity.FAILURE, detail, fix)
