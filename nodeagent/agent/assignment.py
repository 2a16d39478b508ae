"""What the agent and its children agree on: a supervisor's instructions, and where an attempt's files are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.model.attempt import Launch

OWNER_VARIABLE = "NODEAGENT_ATTEMPT_ID"
KILLED = ("supervisor_killed", "the attempt's supervisor was killed")  # A failure's code and message.

# What a supervisor writes beside the agent's record of its attempt.
BEGUN_FILE = "begun"  # Without it, nothing has run.
RESULT_FILE = "result.json"  # The final report. Before that, the latest with a start, an exit or a failure.
SUPERVISOR_FOLDER = "supervisor"  # Holds those two where the supervisor runs as another account.


@dataclass(frozen=True)
class NodeSettings:
    name: str
    address: str
    state_dir: str
    cache_dir: str
    uv_cache: str
    ports: tuple[int, ...]  # The first and last of the pool.
    millicpus: int = 0
    gpu_cpus: Mapping[str, str] = field(default_factory=dict)  # By UUID: the CPUs near each GPU, as Linux lists them.
    simulated: bool = False
    warning: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    build_settings: Mapping[str, str] = field(default_factory=dict, repr=False)  # May hold an index's password.
    max_log_size: int = 1 << 30  # For each worker.
    kill_timeout: float = 60.0  # Seconds after SIGKILL at which a process counts as unkillable.
    keep_files: float = 7 * 86_400.0  # Seconds for which a finished attempt's logs and files stay.
    cache_budget: int = 100 << 30
    keep_cache: float = 30 * 86_400.0
    run_as: str | None = None  # "submitter", or a service account. None is the agent's own user.
    labels: Mapping[str, str] = field(default_factory=dict)
    tenant: str | None = None  # In a child that runs as another account: its name. The caches above are then its own.

    @property
    def files(self) -> Path:
        """Holds `work`, and `outputs` for a fleet with no shared storage."""
        return Path(self.state_dir, "users", self.tenant) if self.tenant else Path(self.state_dir)

    @property
    def venv_cache(self) -> Path:
        return Path(self.cache_dir, "venvs")

    @property
    def records(self) -> Path:
        """A folder for each attempt whose result has not been acknowledged."""
        return Path(self.state_dir, "attempts")

    def job_cache(self, venv_key: str) -> Path:
        """For what jobs with the same venv keep between them."""
        return Path(self.cache_dir, "jobs", venv_key)

    def workspace(self, attempt_id: str) -> "Workspace":
        return Workspace(self.files / "work" / attempt_id)


@dataclass(frozen=True)
class Assignment:
    """Reaches a supervisor on its standard input, so that no secret touches a disk or a command line."""

    attempt_id: str
    launch: Launch
    node: NodeSettings
    ends_with: int | None = None  # The agent's pid, for what no later agent would take up.
    cgroups: tuple[str, ...] = ()  # The attempt's folder in each hierarchy.

    @property
    def workspace(self) -> "Workspace":
        return self.node.workspace(self.attempt_id)

    @property
    def record(self) -> Path:
        """Where the supervisor writes its part."""
        folder = self.node.records / self.attempt_id
        return folder / SUPERVISOR_FOLDER if self.node.tenant else folder

    @property
    def code(self) -> Path:
        return Path(self.launch.spec.code.in_place or self.workspace.root / "code")

    @property
    def workdir(self) -> Path:
        return self.code / self.launch.spec.code.workdir

    @property
    def output_dir(self) -> Path:
        spec = self.launch.spec
        if spec.code.in_place and spec.output:  # The user's own folder is never replaced by a link.
            return self.code / spec.output
        return Path(self.launch.output_root or self.node.files / "outputs", self.launch.job_id)


@dataclass(frozen=True)
class Places:
    """The folders that `cp` may read."""

    code: str
    workdir: str
    output_dir: str


@dataclass(frozen=True)
class Workspace:
    """An attempt's files on one node. Only the agent's children touch them, never the agent."""

    root: Path

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def scratch(self) -> Path:
        """Removed when the attempt ends."""
        return self.root / "scratch"

    @property
    def progress(self) -> Path:
        """A job that is silent touches it, to show that it has not stalled."""
        return self.scratch / "progress"

    @property
    def places(self) -> Path:
        return self.root / "places.json"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"
