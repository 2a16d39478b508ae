"""What the coordinator and an agent tell each other about a node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeagent.model.attempt import Order, Report
from nodeagent.model.gpu import Gpu, GpuFault, GpuLoad, XidCount
from nodeagent.model.stacks import Stack
from nodeagent.model.status import Finding
from nodeagent.model.venv import VenvInfo
from nodeagent.model.visit import VisitQuery


@dataclass(frozen=True)
class Inventory:
    name: str
    address: str  # Where other nodes' workers reach this node's.
    millicpus: int
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()  # Only those that this agent manages.
    missing: tuple[str, ...] = ()  # UUIDs among `gpus` that the latest sample lacks.
    locked: tuple[str, ...] = ()  # UUIDs that another fleet, or an embedded run, holds on this host.
    problem: str | None = None  # Why the GPUs cannot be read. The node then takes no new work.
    driver_version: str | None = None
    simulated: bool = False
    warning: str | None = None  # What may hurt jobs, though the node takes them.
    faults: tuple[GpuFault, ...] = ()
    foreign: Mapping[str, str] = field(default_factory=dict)  # By UUID: who uses a GPU that no attempt here holds.
    xids: tuple[XidCount, ...] = ()
    low_disk: str | None = None  # Where space is short. The node then takes no new work.
    sampled_at: float | None = None  # With a `problem`: when the GPUs were last read.
    metrics_address: str | None = None  # Where the agent serves /metrics, as ADDRESS:PORT.
    labels: Mapping[str, str] = field(default_factory=dict)
    unhealthy: str | None = None  # What the admin's health script said when it failed. The node then takes no new work.
    runs_groups: bool = False  # False from an older agent, which would run the first group's command for every group.
    takes_visits: bool = False  # False from an older agent, which lets nobody into a job, and gives none a terminal.


@dataclass(frozen=True)
class Observed:
    """A node's whole state, as its agent sees it."""

    inventory: Inventory
    reports: tuple[Report, ...] = ()
    session: str = ""  # New at each connection.
    version: int = 0  # Rises within a session.
    clock: float = 0.0  # Seconds since the node booted, just before this was sent. Leases are measured on it.
    agent: str = ""  # The same for as long as the agent's state folder lasts.
    loads: tuple[GpuLoad, ...] = ()  # The latest. They are sent every few seconds while any GPU is in use.


@dataclass(frozen=True)
class Desired:
    """A node's whole state, as the coordinator wants it. An attempt that is absent is left alone."""

    epoch: str  # New at each start of the coordinator.
    version: int  # Rises within an epoch.
    orders: tuple[Order, ...] = ()
    acknowledged: tuple[str, ...] = ()  # Ended attempts whose results the agent may now drop.
    session: str = ""  # The connection that it is meant for.
    cleared: tuple[str, ...] = ()  # The ids of GPU faults that an admin has dealt with.
    heartbeat: float | None = None  # While a lease needs renewing: the most seconds between two observed states.


@dataclass(frozen=True)
class NodeEvent:
    time: float
    kind: str  # "connected", "disconnected", "inventory", "xid", or an attempt's new phase in lower case.
    message: str
    attempt_id: str | None = None


@dataclass(frozen=True)
class LogsQuery:
    attempt_id: str
    name: str | None = None  # One log: a rank, or "setup". None is all of them.
    offsets: Mapping[str, int] = field(default_factory=dict)  # Where to resume, by name.
    follow: bool = False
    names: tuple[str, ...] = ()  # Only these, if any are given: one group's, in a job of several.
    tail: int = 0  # If not 0: a log with no offset starts at a line in its last so many bytes.
    containing: str = ""  # If not empty: only the lines that have this text, in any ASCII case. Not with `follow`.
    eager: bool = False  # Do not wait for the end of a line: someone is typing it.

    def wants(self, name: str) -> bool:
        return self.name in (None, name) and (not self.names or name in self.names)


@dataclass(frozen=True)
class FilesQuery:
    attempt_id: str
    path: str
    skip_outputs: bool = False  # Another node has already sent the output folder that they share.
    output_dir: str | None = None  # As the node reported it. It outlasts the node's record of the attempt.


@dataclass(frozen=True)
class DoctorQuery:
    peers: Mapping[str, str] = field(default_factory=dict)  # Some other nodes: by name, an ADDRESS:PORT that listens.


@dataclass(frozen=True)
class Query:
    """Asks a node for logs, files, a visit, a check-up or else its venvs. It answers on a connection of its own."""

    id: str
    logs: LogsQuery | None = None
    files: FilesQuery | None = None
    prune: bool = False  # Evict the idle venvs, and answer with those.
    doctor: DoctorQuery | None = None
    user: str | None = None  # Whose venvs. None is everyone's.
    visit: VisitQuery | None = None


@dataclass(frozen=True)
class Piece:
    """A part of a node's answer to a query. An empty one ends a whole answer."""

    data: bytes = field(default=b"", repr=False)
    name: str = ""  # The log that `data` belongs to, and where in it.
    offset: int = 0  # In a visit: how many more bytes of input the job has taken.
    venv: VenvInfo | None = None
    error: str | None = None  # Ends the answer.
    absent: bool = False  # With an error: only that this node does not have what was asked for.
    finding: Finding | None = None
    exit_code: int | None = None
    stack: Stack | None = None
