"""What the commands share: the client, and how results are printed."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from nodeagent.errors import NodeagentError

if TYPE_CHECKING:
    from nodeagent.client.client import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(sentence: str) -> None:
    with suppress(OSError):  # A closed terminal is no reason to stop what we are doing.
        click.echo(printable(sentence), err=True)


def connect() -> "Client":
    from nodeagent.client.client import Client

    return click.get_current_context().with_resource(Client(progress=say))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=dataclasses.asdict, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([one_line("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def one_line(text: str) -> str:
    return printable(text.partition("\n")[0])


def printable(text: str) -> str:
    """What one user wrote must not drive another's terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in click.unstyle(text))


def marked(name: str, simulated: bool) -> str:
    return f"{name} (simulated)" if simulated else name


def complete_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from nodeagent.client.client import Client
    from nodeagent.client.locating import fleet_is_up

    try:
        with Client() as client:
            jobs = client.jobs(all=True) if fleet_is_up() else []
    except NodeagentError:
        return []
    return sorted({word for job in jobs for word in (job.id, job.name) if word.startswith(typed)})
