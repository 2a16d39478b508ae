"""What the core is told, and what it asks its shell to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import Drain
from nodeagent.coordinator.prefetch import Prefetch
from nodeagent.model.attempt import LogEnd
from nodeagent.model.node import Observed


@dataclass(frozen=True)
class Started:
    """The first event."""


@dataclass(frozen=True)
class Submitted:
    """The job is already on disk."""

    job: Job
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class ArraySubmitted:
    members: tuple[Submitted, ...]


@dataclass(frozen=True)
class CancelRequested:
    job_id: str  # Or an array's, like the next.
    user: str


@dataclass(frozen=True)
class UpdateRequested:
    job_id: str
    time_limit: float | None = None
    release: bool = False
    priority: int | None = None


@dataclass(frozen=True)
class PrefetchRequested:
    prefetch: Prefetch


@dataclass(frozen=True)
class PrefetchWithdrawn:
    prefetch_id: str


@dataclass(frozen=True)
class DrainRequested:
    node: str
    drain: Drain


@dataclass(frozen=True)
class ResumeRequested:
    node: str
    gpu: str | None = None  # A UUID.


@dataclass(frozen=True)
class ForgetRequested:
    node: str
    user: str


@dataclass(frozen=True)
class NodeConnected:
    """It takes the place of any earlier connection."""

    observed: Observed


@dataclass(frozen=True)
class NodeObserved:
    observed: Observed


@dataclass(frozen=True)
class NodeDisconnected:
    node: str
    session: str


@dataclass(frozen=True)
class NodeTimedOut:
    node: str


@dataclass(frozen=True)
class LeaseRanOut:
    node: str
    attempt_id: str


@dataclass(frozen=True)
class DrainDue:
    node: str


@dataclass(frozen=True)
class BackoffOver:
    job_id: str


@dataclass(frozen=True)
class StallDue:
    job_id: str


@dataclass(frozen=True)
class PlacementDue:
    """One pass serves all the nodes whose room has changed meanwhile."""


Reminder = PlacementDue | NodeTimedOut | LeaseRanOut | DrainDue | BackoffOver | StallDue
Event = (
    (Started | Reminder)
    | (Submitted | ArraySubmitted | CancelRequested | UpdateRequested | PrefetchRequested | PrefetchWithdrawn)
    | (DrainRequested | ResumeRequested | ForgetRequested)
    | (NodeConnected | NodeObserved | NodeDisconnected)
)


# One event's saves are committed together, before anyone is told of them.
@dataclass(frozen=True)
class SaveJob:
    job_id: str


@dataclass(frozen=True)
class SaveNode:
    node: str


@dataclass(frozen=True)
class SaveLogEnds:
    attempt_id: str
    node: str
    ends: tuple[LogEnd, ...]


@dataclass(frozen=True)
class SendDesired:
    node: str


@dataclass(frozen=True)
class Announce:
    """The status of a job, an array or a prefetch has changed."""

    id: str


@dataclass(frozen=True)
class AnnounceQueue:
    """Waiting jobs' places and reasons may have changed."""


@dataclass(frozen=True)
class HangUp:
    node: str


@dataclass(frozen=True)
class Remind:
    """Delivers the event no sooner than `after` seconds from now, in place of an equal one that is still to come."""

    event: Reminder
    after: float


Effect = SaveJob | SaveNode | SaveLogEnds | SendDesired | Announce | AnnounceQueue | HangUp | Remind
