"""The job flags on the command line. Their values are read and checked by the model, as a config file's are."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(readable=False)  # For the shell's completion.


def _value(name: str, metavar: str, help: str, **more: Any) -> tuple[str, str, Any]:
    return name.removeprefix("--"), help, click.option(name, metavar=metavar, help=help, **more)


def _switch(name: str, help: str) -> tuple[str, str, Any]:
    return name, help, click.option(f"--{name}/--no-{name}", default=None, help=help)


_FLAGS = [
    _value("--nodes", "N", "N bundles, each on a node of its own; whole nodes without --gpus-per-node."),
    _value("--gpus-per-node", "G", "GPUs in each of those bundles."),
    _value("--procs-per-node", "P", "Workers in each: by default one per GPU, or one for a launcher like torchrun."),
    _value("--workers", "N", "N bundles packed onto few nodes, one worker each.  [default: 1]"),
    _value("--gpus-per-worker", "G", "GPUs in each of those bundles.  [default: 1]"),
    _value("--gpus", "G", "One worker with G GPUs."),
    _switch("ray", "Run the command once, as the driver of a private Ray cluster made of the bundles."),
    _value("--cpus", "N", "CPUs per bundle. By default, the node's share for its GPUs."),
    _value("--memory", "SIZE", "Memory per bundle, such as 40G. By default, the node's share for its GPUs."),
    _value("--gpu-model", "MODEL", "Only GPUs with these words in their name, such as h100 or 'a100 80gb,h100'."),
    _value("--gpu-memory", "SIZE", "Only GPUs with at least this much memory, such as 40G."),
    _value("--node-label", "K=V", "Only nodes with this label.", multiple=True),
    _value("--on-node", "NAME", "Only these nodes: names or globs, with commas between.", multiple=True),
    _value("--exclude-node", "NAME", "Never these nodes: names or globs, with commas between.", multiple=True),
    _value("--extra", "NAME", "Install this extra of the project.", multiple=True),
    _value("--dep-group", "NAME", "Install this dependency group of the project.", multiple=True),
    _value("--requirements", "FILE", "Build the venv from a requirements file.", type=_FILE),
    _value("--python", "VERSION", "The venv's Python, such as 3.12."),
    _value("--build-env", "K=V", "A variable for building the venv.", multiple=True),
    _value("--interpreter", "PATH", "Use an existing Python as it is, and build nothing.", type=_FILE),
    _value("--group-venv", "EXTRA[,EXTRA]", "Also build this venv ahead, for a Ray worker group.", multiple=True),
    _value("--setup", "FILE", "A script to source once per node. Its exports reach the workers.", type=_FILE),
    _switch("shell", "Run the command in bash, so that it can read $RANK and the like."),
    _value("--env", "K=V", "A variable for the job.", multiple=True),
    _value("--env-file", "FILE", "A file of K=V lines.", multiple=True, type=_FILE),
    _value("--secret", "K", "A variable from this shell that nodeagent never shows.", multiple=True),
    _value("--include", "GLOB", "Ship these files even though they are ignored.", multiple=True, type=_FILE),
    _switch("in-place", "Ship nothing: the project is at the same path on every node."),
    _value("--output", "PATH", "A folder of the project that leads to the job's output folder.", type=_FILE),
    _value("--name", "NAME", "A name to use in place of the job's id."),
    _value("--grace", "TIME", "The time between SIGTERM and SIGKILL when the job is stopped.  [default: 30s]"),
    _value("--time", "TIME", "Stop each attempt after this long, such as 2h30m."),
    _value("--signal", "SIG@TIME", "Warn the workers this long before the time limit, such as USR1@10m."),
    _value("--retries", "N", "Restart the whole job up to N times after it fails.  [default: 0]"),
    _value("--fault-retries", "N", "The same after a node or a GPU fails.  [default: 5 with --retries, else 0]"),
    _value("--lease", "TIME", "Stop after this long without the coordinator, so that a retry elsewhere is safe."),
    _value("--stall", "TIME", "Save the stacks and stop, once no worker has shown progress for this long."),
    _value("--priority", "N", "Jobs with a higher one start first. It may be negative.  [default: 0]"),
    _switch("preemptible", "Use GPUs that are being kept for others, and go back to the queue when they are needed."),
    _value("--after", "JOB", "Start once this job has succeeded; be cancelled if it does not.", multiple=True),
    _value("--after-any", "JOB", "Start once this job has ended, however it did.", multiple=True),
    _value("--array", "N", "Make N jobs, each with its own $NODEAGENT_ARRAY_INDEX, from 0."),
    _value("--max-running", "K", "Run at most K jobs of the array at once."),
]
HELP = {name: help for name, help, _ in _FLAGS}
_OPTIONS = {name: option for name, _, option in _FLAGS}


def some_job_flags(*names: str) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for name in reversed(names):
            command = _OPTIONS[name](command)
        return command

    return decorate


def job_flags_except(*names: str) -> Callable[[F], F]:
    return some_job_flags(*(name for name in _OPTIONS if name not in names))


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}
