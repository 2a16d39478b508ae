"""What a user asks for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from nodeagent.errors import RefusedError
from nodeagent.model.venv import VenvKind, VenvSpec

MAX_BUNDLES = 16_384
MAX_WORKERS_PER_BUNDLE = 256
MAX_WORKERS = 65_536
MAX_VENVS = 32
MAX_GRACE = 86_400
MAX_SECONDS = 366 * 86_400  # For a time limit, a lease or a stall.
MAX_RETRIES = 100
MAX_GROUPS = 16
MAX_PRIORITY = 1000  # And as far below 0.
MAX_ARRAY = 10_000
MAX_NAMED = 1024  # Nodes or labels in a filter, and jobs to wait for.
WARNING_SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")
MAX_STRING_BYTES = 128 * 1024 - 1  # Linux's own limit on one argument or variable.
MAX_TEXT_BYTES = 1024 * 1024  # The command, the variables and the set-up script together,
MAX_OTHER_BYTES = 64 * 1024  # and all else in a spec: paths, extras and the like.

# A job that could set these would reach GPUs that are not its own, or mislead its peers.
RESERVED_VARIABLES = frozenset(
    {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT"}
    | {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK"}
)


@dataclass(frozen=True)
class Shape:
    """How many bundles a worker group has, and what each holds."""

    bundles: int = 1
    spread: bool = False  # Each bundle on a node of its own. Otherwise they are packed onto few nodes.
    gpus: int | None = None  # None is a whole node.
    workers: int | None = None  # Processes per bundle. None is one per GPU.
    millicpus: int | None = None  # None, here and below, is the node's share for the bundle's GPUs.
    memory_bytes: int | None = None
    gpu_model: str | None = None  # Words of the model's name, such as "a100 80gb". Commas separate alternatives.
    gpu_memory_bytes: int | None = None  # The least for each GPU.
    node_labels: tuple[str, ...] = ()  # Each NAME=VALUE that a node must have.
    only_nodes: tuple[str, ...] = ()  # Names or glob patterns, like the next.
    excluded_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class GroupSpec:
    command: tuple[str, ...]
    shape: Shape
    venv: VenvSpec = field(default_factory=VenvSpec)
    name: str = "main"
    env: Mapping[str, str] = field(default_factory=dict)  # On top of the job's.
    service: bool = False  # It is stopped once the groups that are not services have finished.
    colocate: str | None = None  # The group whose bundles are divided among this one's, which holds nothing itself.


@dataclass(frozen=True)
class Code:
    """Where the code is: in a snapshot, or in place at the same path on every node."""

    snapshot: str | None = None  # The SHA-256 of its tar archive.
    in_place: str | None = None
    workdir: str = "."  # Where the command starts, relative to the root.
    git_commit: str | None = None
    git_dirty: bool = False


@dataclass(frozen=True)
class Setup:
    """A script that is sourced once per node."""

    text: str
    path: str | None = None  # Relative to the code's root, if it lies there.


@dataclass(frozen=True)
class LastingCluster:
    """Makes a Ray job one with no command, which stays up until it is cancelled."""

    head: str | None = None  # HOST:PORT of someone else's head, for the bundles to join.


@dataclass(frozen=True)
class WarningSignal:
    name: str  # One of WARNING_SIGNALS.
    before: float  # Seconds ahead of the time limit.


@dataclass(frozen=True)
class Array:
    size: int
    max_running: int | None = None


@dataclass(frozen=True)
class Terminal:
    rows: int = 24
    columns: int = 80
    kind: str = ""  # As $TERM has it.


@dataclass(frozen=True)
class JobSpec:
    name: str
    groups: tuple[GroupSpec, ...]
    code: Code
    ray: bool = False
    setup: Setup | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    output: str | None = None  # A folder, relative to the code's root, that leads to the output folder.
    grace: float = 30.0  # Seconds between SIGTERM and SIGKILL.
    group_venvs: tuple[VenvSpec, ...] = ()  # Those that its Ray worker groups will ask for, to be built ahead.
    cluster: LastingCluster | None = None
    time_limit: float | None = None  # Seconds for each attempt, from the start of its workers.
    warning: WarningSignal | None = None
    retries: int = 0  # After failures of its own,
    fault_retries: int = 0  # and after those of a node or a GPU.
    lease: float | None = None  # Seconds without the coordinator after which an attempt stops by itself.
    stall: float | None = None  # Seconds without progress after which an attempt is stopped.
    priority: int = 0
    preemptible: bool = False
    after: tuple[str, ...] = ()  # Jobs or arrays that must succeed first,
    after_any: tuple[str, ...] = ()  # and those that must only end.
    array: Array | None = None
    venv_digest: str = ""  # Equal for jobs that most likely have the same venvs. It only guides placement.
    terminal: Terminal | None = None  # The first worker runs in one, and its log is what that shows.

    @property
    def group(self) -> GroupSpec:
        return self.groups[0]

    @property
    def venvs(self) -> tuple[VenvSpec, ...]:
        return (*(group.venv for group in self.groups), *self.group_venvs)

    @property
    def outside_head(self) -> str | None:
        return self.cluster.head if self.cluster else None


def validate(spec: JobSpec, secrets: Mapping[str, str]) -> None:
    """Refuses what no fleet could run. The coordinator trusts no client to have done so."""
    _require(1 <= len(spec.groups) <= MAX_GROUPS, f"a job has 1 to {MAX_GROUPS} worker groups, not {len(spec.groups)}")
    _require(
        0 < len(spec.name) <= 128 and spec.name.isprintable() and ":" not in spec.name,
        f"{spec.name[:140]!r} cannot name a job: a name is 1 to 128 printable characters, with no colon",
    )
    _require(0 <= spec.grace <= MAX_GRACE, f"the grace period must be between 0s and 1d, not {spec.grace:g}s")
    _require(len(spec.venvs) <= MAX_VENVS, f"a job has at most {MAX_VENVS} venvs, not {len(spec.venvs)}")
    if spec.cluster is None:
        _require(all(group.command and group.command[0] for group in spec.groups), "there is no command to run")
    else:
        _require(spec.ray and not spec.group.command, "a lasting cluster is a Ray job with no command")
    if (head := spec.outside_head) is not None:
        found = re.fullmatch(r"(?:[\w.-]{1,253}|\[[0-9a-fA-F:.]+\]):(\d{1,5})", head, re.ASCII)
        _require(found and 0 < int(found[1]) < 65536, f"--address must be a Ray head's HOST:PORT, not {head[:80]!r}")
    validate_terminal(spec.terminal)
    _require(not (spec.terminal and (spec.array or spec.cluster)), "--tty is for one job with a command, not an array")
    _validate_groups(spec)
    _validate_life(spec)
    _validate_turn(spec)
    _validate_paths(spec)
    _validate_text(spec, secrets)


def validate_command(command: Sequence[str]) -> None:
    _require(command and command[0], "there is no command to run")
    _require(sum(len(word) + 1 for word in command) <= MAX_TEXT_BYTES, "the command is over the limit of 1 MiB")
    for argument in command:
        _validate_string(argument, "an argument")


def validate_terminal(terminal: Terminal | None) -> None:
    if terminal:
        _require(0 <= terminal.rows < 65536 > terminal.columns >= 0, "a terminal has at most 65535 rows and columns")
        _require(len(terminal.kind) <= 128 and terminal.kind.isprintable(), f"TERM cannot be {terminal.kind!r:.80}")


def validate_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        _require(re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII), f"{name[:80]!r} is not a variable's name")
        _require(name not in RESERVED_VARIABLES, f"{name} is set by nodeagent for each worker, and cannot be given")
        _validate_string(f"{name}={value}", f"the variable {name}")


def validate_seconds(seconds: float | None, flag: str) -> None:
    _require(
        seconds is None or 1 <= seconds <= MAX_SECONDS, f"{flag} must be between 1s and 366d, not {seconds or 0:g}s"
    )


def validate_priority(priority: int) -> None:
    _require(abs(priority) <= MAX_PRIORITY, f"a priority is from -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority}")


def is_digest(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


def _validate_groups(spec: JobSpec) -> None:
    hosts = [group.name for group in spec.groups if group.colocate is None]
    for group in spec.groups:
        _validate_shape(group.shape)
        message = f"the group {group.name[:80]} can only be colocated with one that has bundles of its own"
        _require(group.colocate in (None, *hosts), f"{message}, not with {group.colocate!r:.80}")
    _require(not all(group.service for group in spec.groups), "a job needs a worker group that is not a service")
    if len(spec.groups) == 1:
        return
    _require(not spec.ray, "a Ray job has one worker group; its driver starts others with nodeagent.WorkerGroup")
    for group in spec.groups:
        message = "a name is up to 32 small letters, digits, - and _, and starts with a letter"
        _require(
            re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", group.name), f"{group.name!r:.80} cannot name a group: {message}"
        )
    names = {group.name.replace("-", "_") for group in spec.groups}
    _require(len(names) == len(spec.groups), "two worker groups have the same name, or differ only in - and _")
    _require(
        sum(group.shape.bundles for group in spec.groups) <= MAX_BUNDLES, f"a job has at most {MAX_BUNDLES} bundles"
    )


def _validate_shape(shape: Shape) -> None:
    _require(1 <= shape.bundles <= MAX_BUNDLES, f"a job has 1 to {MAX_BUNDLES} bundles, not {shape.bundles}")
    _require(shape.gpus is not None or shape.spread, "only bundles on nodes of their own can take whole nodes")
    _require((shape.gpus or 0) >= 0, f"a bundle cannot have {shape.gpus} GPUs")
    _require(
        shape.workers is None or 1 <= shape.workers <= MAX_WORKERS_PER_BUNDLE,
        f"a bundle runs 1 to {MAX_WORKERS_PER_BUNDLE} workers, not {shape.workers}",
    )
    workers = shape.bundles * (shape.workers or 1)
    _require(workers <= MAX_WORKERS, f"a job has at most {MAX_WORKERS} workers, not {workers}")
    _require(shape.millicpus is None or shape.millicpus > 0, "a bundle needs more than 0 CPUs")
    _require(shape.memory_bytes is None or shape.memory_bytes > 0, "a bundle needs more than 0 bytes of memory")
    wants_a_kind = shape.gpu_model is not None or shape.gpu_memory_bytes is not None
    _require(shape.gpus != 0 or not wants_a_kind, "--gpu-model and --gpu-memory have no meaning without GPUs")
    _require(all("=" in label for label in shape.node_labels), "--node-label must be NAME=VALUE")
    filters = (shape.gpu_model or "", *shape.node_labels, *shape.only_nodes, *shape.excluded_nodes)
    _require(
        len(filters) <= MAX_NAMED + 1 and all(len(each) <= 320 and each.isprintable() for each in filters),
        f"a group names at most {MAX_NAMED} nodes and labels, each in at most 320 printable characters",
    )


def _validate_turn(spec: JobSpec) -> None:
    validate_priority(spec.priority)
    _require(len(spec.after + spec.after_any) <= MAX_NAMED, f"a job waits for at most {MAX_NAMED} others")
    if array := spec.array:
        _require(1 <= array.size <= MAX_ARRAY, f"an array has 1 to {MAX_ARRAY} jobs, not {array.size}")
        _require(array.max_running is None or array.max_running > 0, "--max-running must be above 0")
        _require(spec.cluster is None, "a lasting cluster cannot be an array")


def _validate_life(spec: JobSpec) -> None:
    for flag, seconds in (("--time", spec.time_limit), ("--lease", spec.lease), ("--stall", spec.stall)):
        validate_seconds(seconds, flag)
    for retries in (spec.retries, spec.fault_retries):
        _require(0 <= retries <= MAX_RETRIES, f"a job has 0 to {MAX_RETRIES} retries of each kind, not {retries}")
    if warning := spec.warning:
        _require(warning.name in WARNING_SIGNALS, f"--signal takes one of {', '.join(WARNING_SIGNALS)}")
        _require(spec.time_limit, "--signal warns of the time limit, so it needs --time")
        _require(0 < warning.before < (spec.time_limit or 0), "--signal must come after the start and before --time")


def _validate_paths(spec: JobSpec) -> None:
    code = spec.code
    if code.in_place is None:
        _require(is_digest(code.snapshot or ""), "a job needs either a snapshot or a folder to run in")
    else:
        _require(code.snapshot is None and code.in_place.startswith("/"), "an in-place job needs an absolute path")
    relative = [code.workdir, spec.output, spec.setup.path if spec.setup else None]
    relative += [venv.path for venv in spec.venvs if venv.kind is not VenvKind.INTERPRETER]
    for path in filter(None, relative):
        inside = not path.startswith("/") and ".." not in PurePosixPath(path).parts and "\0" not in path
        _require(inside, f"{path} lies outside the project")
    _require(
        spec.output is None or not PurePosixPath(code.workdir).is_relative_to(spec.output),
        "--output must name a folder of its own, not the one that the command starts in",
    )


def _validate_text(spec: JobSpec, secrets: Mapping[str, str]) -> None:
    command = [argument for group in spec.groups for argument in group.command]
    for argument in command:
        _validate_string(argument, "an argument")
    texts = [*command, spec.setup.text if spec.setup else ""]
    for variables in (
        spec.env,
        secrets,
        *(group.env for group in spec.groups),
        *(venv.build_env for venv in spec.venvs),
    ):
        validate_variables(variables)
        texts += [*variables, *variables.values()]
    _require(
        sum(map(len, texts)) + command.count("") <= MAX_TEXT_BYTES,
        "the command, variables and set-up script together are over the limit of 1 MiB",
    )
    venvs = [replace(venv, build_env={}) for venv in spec.venvs]
    rest = (spec.code, spec.output, spec.setup and spec.setup.path, spec.group.name, spec.venv_digest, venvs)
    _require(len(repr(rest)) <= MAX_OTHER_BYTES, "the job's paths, names and extras are over the limit of 64 KiB")


def _validate_string(text: str, what: str) -> None:
    _require("\0" not in text, f"{what} holds a NUL byte, which Linux cannot pass to a process")
    _require(len(text.encode(errors="replace")) <= MAX_STRING_BYTES, f"{what} is over Linux's limit of 128 KiB")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RefusedError(message)
