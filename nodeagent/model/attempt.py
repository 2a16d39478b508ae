"""What the coordinator and a node tell each other about an attempt: orders go down, reports come up.

    goal    PREPARE ----------> JOIN --------> RUN --------> STOP
    phase   PREPARING, PREPARED      JOINED        RUNNING        ENDED

The coordinator moves the goal on once every node has reached the phase before it. Only Ray jobs pass through JOIN.
Both only ever move right, and any of them can be followed by STOP or ENDED.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure

SETUP_LOG = "setup"  # The name of the set-up script's log. The others are named by rank.
MAX_ENDPOINTS = 1024  # A larger group's are not listed: they go into one variable, and to every node.


class Goal(IntEnum):
    PREPARE = 1  # Take the leases, unpack the code, get the venv, source the set-up script.
    JOIN = 2  # Start this node's part of the Ray cluster.
    RUN = 3
    STOP = 4


class Phase(IntEnum):
    PREPARING = 1
    PREPARED = 2
    JOINED = 3
    RUNNING = 4
    ENDED = 5  # Every process is gone, and every lease given back.


@dataclass(frozen=True)
class Bundle:
    index: int
    node: str
    gpus: tuple[int, ...]  # Ascending indexes.
    gpu_uuids: tuple[str, ...]
    millicpus: int
    memory_bytes: int
    first_rank: int
    workers: int  # Under Ray, 1 for the driver's bundle and 0 for the others.
    group: int = 0  # Its place among the spec's. `index` and `first_rank` run on from one group to the next.

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.workers)


@dataclass(frozen=True)
class Span:
    """One group's part of an attempt, over all nodes."""

    first_bundle: int
    first_rank: int
    bundles: int
    workers: int
    nodes: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.workers)


@dataclass(frozen=True)
class Endpoint:
    """Where one worker of a job of several groups may serve."""

    rank: int
    address: str
    port: int
    master_port: int | None = None  # For the first of a group: that group's rendezvous.


@dataclass(frozen=True)
class GroupAddress:
    """Where a group is found: its first worker's endpoint and, up to MAX_ENDPOINTS, a list of all."""

    address: str = ""
    port: int = 0
    master_port: int | None = None
    endpoints: str = ""  # HOST:PORT for each rank, with commas between.


@dataclass(frozen=True)
class Launch:
    """All that one node needs to know in order to prepare its part of an attempt.

    One with no bundles is a prefetch: the node builds the spec's venvs, and that is the end of it.
    """

    job_id: str
    attempt: int
    spec: JobSpec
    bundles: tuple[Bundle, ...]  # This node's.
    bundle_count: int  # Over all nodes, like the next two.
    node_count: int
    world_size: int
    fleet_env: Mapping[str, str] = field(default_factory=dict)
    output_root: str | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    ray_token: str = field(default="", repr=False)
    user: str = ""  # Who submitted the job.
    spans: tuple[Span, ...] = ()  # For each group, in a job of several.

    @property
    def is_prefetch(self) -> bool:
        return not self.bundles

    @property
    def is_head(self) -> bool:
        return self.spec.ray and self.is_first and self.spec.outside_head is None

    @property
    def is_first(self) -> bool:
        return self.leads(0)

    @property
    def groups(self) -> list[int]:
        """Those that this node needs the venvs of, by their places in the spec."""
        return sorted({bundle.group for bundle in self.bundles} or range(len(self.spec.groups)))

    def span(self, group: int) -> Span:
        return self.spans[group] if self.spans else Span(0, 0, self.bundle_count, self.world_size, self.node_count)

    def leads(self, group: int) -> bool:
        """A group's first node resolves its unlocked dependencies, and hosts its rendezvous or the Ray head."""
        return any(bundle.index == self.span(group).first_bundle for bundle in self.bundles)

    @property
    def gpus(self) -> dict[str, int]:
        """This node's GPUs: index by UUID."""
        return {uuid: index for b in self.bundles for uuid, index in zip(b.gpu_uuids, b.gpus, strict=True)}


@dataclass(frozen=True)
class Order:
    attempt_id: str
    goal: Goal
    launch: Launch | None = None  # Only while the goal is PREPARE, like the resolution.
    resolution: str | None = None  # The versions chosen where there is no lockfile. See `model.resolution`.
    master_address: str | None = None  # The first node's, with its leased port; from JOIN on.
    master_port: int | None = None
    time_limit: float | None = None  # Seconds from the start of the workers. Unset leaves the limit as it is.
    lease_until: float | None = None  # From JOIN on, on the node's own clock (CLOCK_BOOTTIME).
    save_stacks: bool = False  # The job has stalled. Done once, and before any signal.
    addresses: tuple[GroupAddress, ...] = ()  # For each group of several: with RUN, until the node's workers run.


@dataclass(frozen=True)
class WorkerReport:
    rank: int  # Through the whole job, as everywhere between a node and the coordinator.
    pid: int | None = None
    exit_code: int | None = None


@dataclass(frozen=True)
class LogEnd:
    """The last bytes of one log, which the coordinator keeps in case the node never comes back."""

    name: str
    offset: int
    text: str = field(repr=False)  # Bytes that are not UTF-8 are escaped as surrogates.


@dataclass(frozen=True)
class Report:
    """All that one node has observed of an attempt. Each report replaces the one before."""

    attempt_id: str
    phase: Phase = Phase.PREPARING
    gpu_uuids: tuple[str, ...] = ()
    progress: str | None = None  # What a slow step is doing, for the user.
    resolution: str | None = None  # From a group's first node, until the goal moves past PREPARE.
    port: int | None = None  # From the first node: the rendezvous port, or the Ray head's.
    dashboard_port: int | None = None  # From a Ray head that has a dashboard.
    versions: str | None = None  # For Ray jobs: "Ray 2.52.0 on Python 3.12.3". All nodes must agree.
    venv_built: bool = False
    output_dir: str | None = None
    workers: tuple[WorkerReport, ...] = ()
    failure: Failure | None = None
    declined: str | None = None  # Why the node could not take its part. Nothing ran, so the job queues again.
    written_files: tuple[str, ...] = ()  # The first few that the job wrote into its copy of the code.
    written_count: int = 0
    job_id: str = ""  # For a coordinator that has no record of the attempt.
    quiet: bool = False  # Nothing here has shown progress for the job's `stall`.
    unkillable: str | None = None  # With ENDED: what outlived SIGKILL. The attempt's GPUs here go into quarantine.
    kept_until: float | None = None  # With ENDED: when its logs and other files may be removed from the node.
    log_ends: tuple[LogEnd, ...] = ()
    user: str = ""  # Who submitted the job, for the metrics of an agent that adopts the attempt.
    endpoints: tuple[Endpoint, ...] = ()  # From PREPARED on, in a job of several groups.
    finished: bool = False  # Every worker here that is not a service has exited with 0, without being asked to stop.
