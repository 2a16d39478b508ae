"""The job flags. Config files, job files, the Python client and the CLI all use these names."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import PurePosixPath
from typing import Any

from nodeagent.errors import RefusedError
from nodeagent.model import tables
from nodeagent.model.spec import (
    MAX_ARRAY,
    MAX_BUNDLES,
    MAX_PRIORITY,
    MAX_RETRIES,
    MAX_WORKERS_PER_BUNDLE,
    WARNING_SIGNALS,
    Shape,
    WarningSignal,
)
from nodeagent.model.tables import reads, whole_number

_BUNDLES = reads(whole_number(1, MAX_BUNDLES))
_GPUS = reads(whole_number(0, 1024))
_RETRIES = reads(whole_number(0, MAX_RETRIES))
_MEMBERS = reads(whole_number(1, MAX_ARRAY))

DEFAULT_FAULT_RETRIES = 5


def _warning(text: str) -> WarningSignal:
    name, _, before = text.partition("@")
    if (name := name.strip().upper().removeprefix("SIG")) in WARNING_SIGNALS:
        with suppress(ValueError):
            return WarningSignal(name, tables.duration(before))
    raise ValueError(f"a signal and a duration, such as USR1@10m; the signals are {', '.join(WARNING_SIGNALS)}")


def _signal(value: Any) -> str:
    _warning(text := tables.text(value))
    return text


@dataclass(frozen=True)
class JobOptions:
    nodes: int | None = field(default=None, metadata=_BUNDLES)
    gpus_per_node: int | None = field(default=None, metadata=_GPUS)
    procs_per_node: int | None = field(default=None, metadata=reads(whole_number(1, MAX_WORKERS_PER_BUNDLE)))
    workers: int | None = field(default=None, metadata=_BUNDLES)
    gpus_per_worker: int | None = field(default=None, metadata=_GPUS)
    gpus: int | None = field(default=None, metadata=_GPUS)
    ray: bool = field(default=False, metadata=reads(tables.switch))
    cpus: float | None = field(default=None, metadata=reads(tables.cpu_count))
    memory: int | None = field(default=None, metadata=reads(tables.size))

    gpu_model: str | None = field(default=None, metadata=reads(tables.text))
    gpu_memory: int | None = field(default=None, metadata=reads(tables.size))
    node_label: Mapping[str, str] = field(default_factory=dict, metadata=reads(tables.variables))
    on_node: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    exclude_node: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))

    extra: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    dep_group: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    requirements: str | None = field(default=None, metadata=reads(tables.text))
    python: str | None = field(default=None, metadata=reads(tables.text))
    build_env: Mapping[str, str] = field(default_factory=dict, metadata=reads(tables.variables))
    interpreter: str | None = field(default=None, metadata=reads(tables.text))
    group_venv: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))

    setup: str | None = field(default=None, metadata=reads(tables.text))
    shell: bool = field(default=False, metadata=reads(tables.switch))
    env: Mapping[str, str] = field(default_factory=dict, metadata=reads(tables.variables))
    env_file: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    secret: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    include: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    in_place: bool = field(default=False, metadata=reads(tables.switch))
    output: str | None = field(default=None, metadata=reads(tables.text))
    name: str | None = field(default=None, metadata=reads(tables.text))
    grace: float = field(default=30.0, metadata=reads(tables.duration))
    time: float | None = field(default=None, metadata=reads(tables.duration))
    signal: str | None = field(default=None, metadata=reads(_signal))
    retries: int = field(default=0, metadata=_RETRIES)
    fault_retries: int | None = field(default=None, metadata=_RETRIES)
    lease: float | None = field(default=None, metadata=reads(tables.duration))
    stall: float | None = field(default=None, metadata=reads(tables.duration))

    priority: int = field(default=0, metadata=reads(whole_number(-MAX_PRIORITY, MAX_PRIORITY)))
    preemptible: bool = field(default=False, metadata=reads(tables.switch))
    after: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    after_any: tuple[str, ...] = field(default=(), metadata=reads(tables.texts))
    array: int | None = field(default=None, metadata=_MEMBERS)
    max_running: int | None = field(default=None, metadata=_MEMBERS)

    @property
    def warning(self) -> WarningSignal | None:
        return _warning(self.signal) if self.signal else None

    @property
    def fault_budget(self) -> int:
        """A job is only ever run twice if it has said that it may be."""
        if self.fault_retries is not None:
            return self.fault_retries
        return DEFAULT_FAULT_RETRIES if self.retries else 0

    def shape(self, command: Sequence[str]) -> Shape:
        bundles, spread, gpus, workers = self._layout(command)
        return Shape(
            bundles,
            spread,
            gpus,
            workers,
            millicpus=None if self.cpus is None else round(self.cpus * 1000),
            memory_bytes=self.memory,
            # A default kind of GPU is for the jobs that have any.
            gpu_model=None if gpus == 0 else (self.gpu_model or "").strip() or None,
            gpu_memory_bytes=None if gpus == 0 else self.gpu_memory,
            node_labels=tuple(f"{name.strip()}={value.strip()}" for name, value in self.node_label.items()),
            only_nodes=_node_names(self.on_node),
            excluded_nodes=_node_names(self.exclude_node),
        )

    def _layout(self, command: Sequence[str]) -> tuple[int, bool, int | None, int | None]:
        if self.nodes is None and self.gpus_per_node is None and self.procs_per_node is None:
            gpus = next(count for count in (self.gpus, self.gpus_per_worker, 1) if count is not None)
            return self.workers or 1, False, gpus, 1
        if self.ray and self.procs_per_node is not None:
            raise RefusedError("--procs-per-node has no meaning with --ray, where the command runs once")
        return self.nodes or 1, True, self.gpus_per_node, self.procs_per_node or (1 if _is_launcher(command) else None)


READERS: Mapping[str, tables.Reader] = {option.name: option.metadata["reader"] for option in fields(JobOptions)}

SHAPE = {"nodes", "gpus_per_node", "procs_per_node", "workers", "gpus_per_worker", "gpus", "cpus", "memory"}
GPU_KIND = {"gpu_model", "gpu_memory"}
PLACEMENT = SHAPE | GPU_KIND | {"node_label", "on_node", "exclude_node"}
PER_GROUP = PLACEMENT | {"extra", "dep_group", "requirements", "python", "build_env", "interpreter", "env", "shell"}

# Within each line, one way excludes the others.
_WAYS = (
    ({"nodes", "gpus_per_node", "procs_per_node"}, {"workers", "gpus_per_worker"}, {"gpus"}),
    ({"interpreter"}, {"requirements"}, {"extra", "dep_group"}),
    ({"interpreter"}, {"python", "build_env"}),
)
_ADD_UP = {"env_file", "secret", "include", "exclude_node"}


def read_layer(table: object, where: Callable[[str], str]) -> dict[str, Any]:
    """The options that one source sets."""
    layer = tables.read_values(JobOptions, table, where)
    for name in layer:
        if clash := _rivals(name) & layer.keys():
            raise RefusedError(f"{where(name)} cannot be combined with {where(min(clash))}")
    return layer


def combine(*layers: Mapping[str, Any]) -> JobOptions:
    """Later layers win. One that says `--workers 2` thereby drops an earlier default of `nodes = 4`."""
    options: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            for rival in _rivals(name):
                options.pop(rival, None)
            if isinstance(value, Mapping):
                options[name] = {**options.get(name, {}), **value}
            else:
                options[name] = (*options.get(name, ()), *value) if name in _ADD_UP else value
    return JobOptions(**options)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _node_names(typed: Sequence[str]) -> tuple[str, ...]:
    """A comma, a semicolon or a space separates names, except within a glob's brackets."""
    return tuple(dict.fromkeys(name for each in typed for name in re.findall(r"(?:\[[^][]*\]|[^,;\s])+", each)))


def _rivals(name: str) -> set[str]:
    lines = [ways for ways in _WAYS if any(name in way for way in ways)]
    return {rival for ways in lines for way in ways if name not in way for rival in way}


_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "vllm"}
_LAUNCHER_MODULES = re.compile(r"torch\.distributed\.(run|launch)|accelerate\..+|deepspeed\.launcher\..+|vllm\..+")
_WRAPPERS = {"env", "exec", "nice", "nohup", "time", "numactl", "uv", "run"}


def _is_launcher(command: Sequence[str]) -> bool:
    """Whether the command starts one process per GPU by itself."""
    words = list(command)
    if len(words) > 2 and PurePosixPath(words[0]).name in ("bash", "sh") and re.fullmatch(r"-\w*c", words[1]):
        return any(_is_launcher(words) for words in _simple_commands(words[2]))
    under_uv = bool(words) and PurePosixPath(words[0]).name == "uv"
    for before, word in zip(["", *words], words, strict=False):
        program = PurePosixPath(word).name
        if before == "-m":
            return bool(_LAUNCHER_MODULES.fullmatch(word))
        if under_uv and before in ("--extra", "--group", "--package", "--python"):
            continue  # `uv run --extra vllm python train.py` does not run vllm.
        if not (word.startswith("-") or "=" in word or program in _WRAPPERS or program.startswith("python")):
            return program in _LAUNCHERS
    return False


def _simple_commands(script: str) -> list[list[str]]:
    lexer = shlex.shlex(script.replace("\\\n", " ").replace("\n", ";"), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            commands += [[]] if set(word) <= set(";&|") else [[*commands.pop(), word]]
    except ValueError:
        pass  # The shell will report its own syntax errors.
    return commands
