"""What users are shown. These are the Python client's results and, field for field, the CLI's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class JobState(StrEnum):
    QUEUED = "queued"
    PREPARING = "preparing"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class NodeState(StrEnum):
    READY = "ready"
    DEGRADED = "degraded"
    DRAINING = "draining"
    UNREACHABLE = "unreachable"


class GpuState(StrEnum):
    FREE = "free"
    ALLOCATED = "allocated"
    FOREIGN = "foreign"
    QUARANTINED = "quarantined"
    MISSING = "missing"


@dataclass(frozen=True)
class Reason:
    code: str  # For programs.
    text: str  # For people: a sentence with the numbers in it.


@dataclass(frozen=True)
class Failure:
    """The first thing that went wrong. What fails afterwards most likely died of it."""

    node: str
    message: str  # Without the node's name: "rank 3 exited with code 42".
    code: str = "failed"  # The same for programs: "worker_failed", "build_failed", "head_died".
    rank: int | None = None  # None where no worker is to blame.
    gpus: tuple[int, ...] = ()
    exit_code: int | None = None  # 128 + N for signal N.
    last_lines: str = ""
    hint: str | None = None
    group: str | None = None  # In a job of several: the one that `rank` counts within.


@dataclass(frozen=True)
class WorkerStatus:
    group: str
    rank: int
    node: str
    gpus: tuple[int, ...]
    pid: int | None = None
    exit_code: int | None = None


@dataclass(frozen=True)
class JobNode:
    """One node's part in a job."""

    name: str
    gpus: tuple[int, ...]
    progress: str | None = None
    venv_built: bool = False  # False for a cache hit.
    output_dir: str | None = None
    written_files: tuple[str, ...] = ()  # The first few that the job wrote into its copy of the code.
    written_count: int = 0
    kept_until: float | None = None  # For those files, and the logs. Outputs are kept for good.
    unreachable: bool = False  # The job may well be running there all the same.


@dataclass(frozen=True)
class AttemptStatus:
    number: int
    nodes: tuple[str, ...]
    reason: str  # Why it ended, or else what it is doing.
    reason_code: str
    started_at: float | None = None
    ended_at: float | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    user: str
    state: JobState
    reason: str
    reason_code: str
    command: tuple[str, ...]
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    attempt: int | None = None
    gpu_count: int | None = None
    simulated: bool = False
    git_commit: str | None = None
    git_dirty: bool = False
    failure: Failure | None = None
    workers: tuple[WorkerStatus, ...] = ()  # Empty in listings, like the nodes and the attempts.
    nodes: tuple[JobNode, ...] = ()
    attempts: tuple[AttemptStatus, ...] = ()
    time_limit: float | None = None  # In seconds.
    priority: int = 0
    preemptible: bool = False
    position: int | None = None  # While it is in line: its place, from 1,
    latest_start: float | None = None  # and the latest that it starts, where time limits tell.
    array_id: str | None = None  # An array as a whole has its own id here, and no index.
    array_index: int | None = None
    array_size: int | None = None


@dataclass(frozen=True)
class Forecast:
    """What would become of a job that was submitted now."""

    reason: str
    nodes: tuple[JobNode, ...] = ()  # Where it would start at once. Empty if it would wait.


@dataclass(frozen=True)
class NodeStatus:
    name: str
    state: NodeState
    address: str
    gpus: int
    free_gpus: int
    cpus: float
    memory_bytes: int
    reason: str | None = None
    driver_version: str | None = None
    simulated: bool = False
    sample_age: float | None = None  # While its GPUs cannot be read: the seconds since they last were.
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuStatus:
    node: str
    index: int
    uuid: str
    model: str
    memory_bytes: int
    state: GpuState
    job: str | None = None
    reason: str | None = None
    simulated: bool = False
    xids: Mapping[str, int] = field(default_factory=dict)  # How often each code was seen since its agent started.


@dataclass(frozen=True)
class VenvStatus:
    node: str
    key: str
    source: str
    python_version: str
    size_bytes: int
    built_at: float
    last_used_at: float
    simulated: bool = False


@dataclass(frozen=True)
class LogChunk:
    """Bytes that a worker wrote to stdout or stderr, exactly as it wrote them."""

    node: str
    rank: int | None  # None for the node's set-up script.
    offset: int
    data: bytes
    attempt: int = 1
    group: str | None = None  # In a job of several: the one that `rank` counts within.


class PrefetchState(StrEnum):
    WAITING = "waiting"
    BUILDING = "building"
    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"


@dataclass(frozen=True)
class PrefetchStatus:
    """One venv on one node."""

    node: str
    venv: str  # Such as "extra vllm".
    state: PrefetchState
    reason: str | None = None  # The step that is under way, or why it failed.


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILURE = "failure"


@dataclass(frozen=True)
class Finding:
    """The result of one of the doctor's checks on one node."""

    node: str
    check: str  # Such as "driver" or "shm".
    severity: Severity
    detail: str
    fix: str | None = None


class Role(StrEnum):
    ADMIN = "admin"
    MEMBER = "member"
    MONITOR = "monitor"  # Lists the agents, for Prometheus.
    JOIN = "join"  # Lets a host become a node.
    NODE = "node"  # Held as a certificate, and not as a token.


@dataclass(frozen=True)
class Credential:
    id: str
    role: Role
    name: str  # A user's or a node's. For the other roles, that of the admin who made it.
    created_at: float
    expires_at: float | None = None


@dataclass(frozen=True)
class NewToken:
    token: str = field(repr=False)
    credential: Credential
    address: str  # The HOST:PORT at which to use it.
