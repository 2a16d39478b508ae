"""`venv list`, `venv prune` and `venv prefetch`."""

import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from nodeagent.cli.common import connect, json_option, marked, one_line, print_json, print_table, say
from nodeagent.cli.flags import given, some_job_flags
from nodeagent.errors import RefusedError
from nodeagent.model.units import format_duration, format_size

if TYPE_CHECKING:
    from nodeagent.client.client import Client
    from nodeagent.model.status import PrefetchStatus, VenvStatus


@click.group()
def venv() -> None:
    """The nodes' venv caches."""


@venv.command("list")
@json_option
def list_venvs(as_json: bool) -> None:
    """List the cached venvs."""
    client = connect()
    _mention_offline(client, "listed")
    _show(client.venvs(), as_json)


@venv.command()
@click.option("--node", "nodes", metavar="NAME", multiple=True, help="Only on this node. By default, on all.")
@json_option
def prune(nodes: Sequence[str], as_json: bool) -> None:
    """Evict the venvs and caches that no job is using, and list those venvs."""
    client = connect()
    if not nodes:
        _mention_offline(client, "pruned")
    _show(client.prune_venvs(nodes=nodes), as_json)


def _mention_offline(client: "Client", left_undone: str) -> None:
    for node in client.nodes():
        if node.state == "unreachable":
            say(f"{node.name} is offline, so its venvs are not {left_undone}")


def _show(found: Sequence["VenvStatus"], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = [
        [
            marked(v.node, v.simulated),
            v.key,
            v.source,
            v.python_version,
            format_size(v.size_bytes),
            _ago(v.last_used_at),
        ]
        for v in found
    ]
    print_table(["NODE", "KEY", "SOURCE", "PYTHON", "SIZE", "LAST USED"], rows)


@venv.command(context_settings={"allow_interspersed_args": False})
@click.option("--extra", "extras", metavar="NAME[,NAME]", multiple=True, help="One venv for each time it is given.")
@some_job_flags("dep-group", "requirements", "python", "build-env", "secret", "include", "in-place")
@click.option("--node", "nodes", metavar="NAME", multiple=True, help="Only on this node. By default, on all.")
@click.option("--here", is_flag=True, help="On this machine, with no fleet: for an image build.")
@click.option("--cache-dir", type=click.Path(resolve_path=True), metavar="DIR", help="With --here: an agent's cache.")
@json_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def prefetch(
    command: Sequence[str],
    extras: Sequence[str],
    nodes: Sequence[str],
    here: bool,
    cache_dir: str | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Build a project's venvs ahead of its jobs.

    Without --extra, those that `run` would use here. Give COMMAND if it names a script with inline metadata.
    """
    if nodes if here else cache_dir:
        raise RefusedError("--node is for a fleet, and --cache-dir is for --here")
    if here:
        from nodeagent.client.prefetch import build_here

        statuses: Iterable[PrefetchStatus] = build_here(command, extras, given(flags), cache_dir, _tell)
    else:
        statuses = connect().prefetch(command, extras=extras, nodes=nodes, **given(flags))
    results = {}
    for status in statuses:
        results[status.venv, status.node] = status
        _tell(status)
    failures = {status.reason or "": status for status in results.values() if status.state == "failed"}
    for reason, status in failures.items():  # Each cause once, however many nodes met it.
        say(f"error: on {status.node}, for {status.venv}: {reason}")
    if as_json:
        print_json(list(results.values()))
    else:
        print_table(["VENV", "NODE", "RESULT"], [[each.venv, each.node, each.state] for each in results.values()])
    return 1 if failures else 0


def _tell(status: "PrefetchStatus") -> None:
    if status.state == "building":
        say(one_line(f"{status.node}: {status.reason}"))


def _ago(when: float) -> str:
    return f"{format_duration(max(time.time() - when, 0))} ago"
