"""What the core is told, and what it asks its shell to do."""

from dataclasses import dataclass

from nodeagent.agent.ledger import GpuRecord
from nodeagent.model.attempt import Launch, Order, Report
from nodeagent.model.gpu import GpuSample, Xid
from nodeagent.model.node import Desired, NodeEvent


@dataclass(frozen=True)
class Dialled:
    session: str


@dataclass(frozen=True)
class DesiredReceived:
    desired: Desired


@dataclass(frozen=True)
class Sampled:
    sample: GpuSample


@dataclass(frozen=True)
class XidSeen:
    xid: Xid


@dataclass(frozen=True)
class LocksProbed:
    locked: frozenset[str]  # UUIDs whose host-wide lock anyone holds, this agent's supervisors included.


@dataclass(frozen=True)
class DiskChecked:
    shortage: str | None


@dataclass(frozen=True)
class ShmChecked:
    shortage: str | None


@dataclass(frozen=True)
class HealthChecked:
    complaint: str | None  # from the admin's script


@dataclass(frozen=True)
class CodeFetched:
    attempt_id: str


@dataclass(frozen=True)
class Reported:
    report: Report


@dataclass(frozen=True)
class AttemptLost:
    """It will send no result of its own, and none of its processes is left but the `unkillable`."""

    attempt_id: str
    code: str
    message: str
    unkillable: str | None = None


@dataclass(frozen=True)
class Inspected:
    attempt_id: str


@dataclass(frozen=True)
class StopEverything:
    pass


Event = (
    (Dialled | DesiredReceived | StopEverything)
    | (Sampled | XidSeen | LocksProbed | DiskChecked | ShmChecked | HealthChecked)
    | (CodeFetched | Reported | AttemptLost | Inspected)
)


@dataclass(frozen=True)
class SaveGpus:
    """It comes before an event's other effects."""

    record: GpuRecord


@dataclass(frozen=True)
class FetchCode:
    """Get the snapshot, and a fresh sample of the GPUs."""

    attempt_id: str
    launch: Launch


@dataclass(frozen=True)
class StartSupervisor:
    attempt_id: str
    launch: Launch


@dataclass(frozen=True)
class Forward:
    order: Order


@dataclass(frozen=True)
class Inspect:
    """Get a fresh sample, which shows whether the attempt's memory is released, and whether a GPU was to blame."""

    attempt_id: str


@dataclass(frozen=True)
class Forget:
    attempt_id: str


@dataclass(frozen=True)
class Sweep:
    pass


@dataclass(frozen=True)
class SendObserved:
    pass


@dataclass(frozen=True)
class Emit:
    event: NodeEvent


Effect = SaveGpus | FetchCode | StartSupervisor | Forward | Inspect | Forget | Sweep | SendObserved | Emit
