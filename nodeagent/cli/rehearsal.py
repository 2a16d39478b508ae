"""What `--dry-run` prints."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodeagent.cli.common import printable
from nodeagent.client.client import Client
from nodeagent.client.draft import draft
from nodeagent.client.selection import Selection
from nodeagent.model.options import as_flag, read_layer
from nodeagent.model.spec import GroupSpec, JobSpec
from nodeagent.model.status import Forecast
from nodeagent.model.units import counted, format_duration, format_size
from nodeagent.scheduler.words import describe
from nodeagent.wire.convert import from_wire

_MOST_NODES = 16


def rehearse(
    client: Client | None, command: Sequence[str], file: Path | None, flags: Mapping[str, Any]
) -> Iterator[str]:
    if client:
        job = client._sender.draft(command, Path(), flags, file=file)
        forecast = from_wire(Forecast, client._sender.forecast(job))
    else:
        job, forecast = draft(command, Path(), read_layer(flags, as_flag), {}, path=file), Forecast("")
    spec, several = job.spec, len(job.spec.groups) > 1
    facts = {
        "name": spec.name,
        **({} if several else _group(spec.group, spec.ray)),
        "also built": "; ".join(map(str, spec.group_venvs)),
        "variables": ", ".join(
            [*spec.env, *(() if several else spec.group.env), *(f"{name} (secret)" for name in job.secrets)]
        ),
        **_turn(spec),
        "code": f"{spec.code.in_place}{'' if job.selection else ', in place'}",
        "starts in": spec.code.workdir,
    }
    yield from _lines(facts)
    for group in spec.groups if several else ():
        role = ", a service" * group.service + f", on the bundles of {group.colocate}" * bool(group.colocate)
        yield ""
        yield from _lines({"group": group.name + role, **_group(group, spec.ray), "variables": ", ".join(group.env)})
    if forecast.reason:
        yield ""
        yield from _lines({"forecast": "for its first job, " * bool(spec.array) + forecast.reason})
        for node in forecast.nodes[:_MOST_NODES]:
            yield printable(f"  {node.name}: {'GPUs ' + ','.join(map(str, node.gpus)) if node.gpus else 'no GPU'}")
        if len(forecast.nodes) > _MOST_NODES:
            yield f"  and {len(forecast.nodes) - _MOST_NODES} more"
    if job.selection:
        yield from map(printable, _files(job.selection))


def _group(group: GroupSpec, ray: bool) -> dict[str, str]:
    return {
        "command": shlex.join(group.command),
        "shape": describe(group.shape) + (", as a Ray cluster" if ray else ""),
        "venv": f"{group.venv}{'' if group.venv.locked else '; no lockfile, so one node resolves it'}",
    }


def _turn(spec: JobSpec) -> dict[str, str]:
    array = counted(spec.array.size, "job") if spec.array else ""
    return {
        "array": array + (f", {spec.array.max_running} at a time" if spec.array and spec.array.max_running else ""),
        "time limit": format_duration(spec.time_limit) if spec.time_limit else "",
        "priority": f"{spec.priority}, preemptible" if spec.preemptible else str(spec.priority or ""),
        "after": ", ".join([*spec.after, *(f"{name} (however it ends)" for name in spec.after_any)]),
    }


def _lines(facts: Mapping[str, str]) -> Iterator[str]:
    return (printable(f"{name:<11}{value}") for name, value in facts.items() if value)


def _files(selection: Selection) -> Iterator[str]:
    yield f"\nships: {counted(len(selection.files), 'file')}, {format_size(selection.size)}"
    for name in sorted(selection.files):
        yield f"  {name}  ({selection.forced.get(name, 'not ignored')})"
    if selection.skipped:
        yield "\nleft out:"
    for name, why in sorted(selection.skipped.items()):
        yield f"  {name}  ({why})"
