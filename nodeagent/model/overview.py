"""The whole fleet at a glance, and what its users have had of it."""

from dataclasses import dataclass

from nodeagent.model.status import GpuState, JobStatus, NodeState

UNKNOWN = -1


@dataclass(frozen=True)
class NodeRow:
    """The tuples have an entry for each GPU, which keeps a thousand nodes small."""

    name: str
    state: NodeState
    reason: str | None = None
    model: str = ""
    simulated: bool = False
    indexes: tuple[int, ...] = ()
    states: tuple[GpuState, ...] = ()
    holders: tuple[str, ...] = ()  # A job's id, or else why the GPU is not free, or "".
    utilization: tuple[int, ...] = ()  # In percent, like the next, or UNKNOWN.
    memory: tuple[int, ...] = ()
    idle: tuple[bool, ...] = ()  # A running job holds it, and has left it unused for a while.


@dataclass(frozen=True)
class Holder:
    """A job that has bundles."""

    id: str
    name: str
    user: str
    state: str
    gpus: int
    started_at: float | None = None


@dataclass(frozen=True)
class Overview:
    time: float
    nodes: tuple[NodeRow, ...] = ()
    holders: tuple[Holder, ...] = ()
    queue: tuple[JobStatus, ...] = ()  # The front of it, in order.
    queued: int = 0


@dataclass(frozen=True)
class Usage:
    """One user's GPU time in one period."""

    user: str
    start: float
    end: float
    allocated_hours: float
    busy_hours: float  # Weighted by utilisation.
    jobs: int
