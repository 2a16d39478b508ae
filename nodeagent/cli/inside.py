"""The commands that go inside a running job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nodeagent.cli.common import complete_job, connect, json_option, print_json, printable, say
from nodeagent.cli.following import await_start, is_array
from nodeagent.errors import NotFoundError, RefusedError

if TYPE_CHECKING:
    from nodeagent.client.client import Client
    from nodeagent.client.forwarding import PortForward
    from nodeagent.model.status import JobStatus

_job = click.argument("job", shell_complete=complete_job)
_group = click.option("--group", metavar="NAME", help="The worker group. By default, the first.")
_rank = click.option(
    "--rank",
    type=click.IntRange(0, 2**31 - 1),
    metavar="R",
    help="The worker: by default, 0. For a Ray job, a bundle: by default, the driver's.",
)


@click.command("exec")
@_job
@_group
@_rank
@click.option("--tty/--no-tty", default=None, help="Give it a terminal. By default, if stdin and stdout are one.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def exec_(job: str, group: str | None, rank: int | None, tty: bool | None, command: Sequence[str]) -> int:
    """Run a command in a worker's venv, variables, folder and GPUs, and exit with its code."""
    from nodeagent.cli.interactive import run_inside

    if not command:
        raise RefusedError("there is no command to run", hint=f"nodeagent exec {job} -- bash")
    client = connect()
    return run_inside(client, _once_prepared(client, job), command, group, rank, tty)


@click.command()
@_job
@click.argument("port", type=click.IntRange(1, 65535))
@_group
@_rank
@click.option(
    "--local-port", type=click.IntRange(0, 65535), metavar="N", help="By default PORT if it is free, or else any."
)
def forward(job: str, port: int, group: str | None, rank: int | None, local_port: int | None) -> None:
    """Reach a port that a job listens on, through 127.0.0.1 here, until the job ends.

    It prints the URL. Port 8265 of a Ray job is its dashboard.
    """
    client = connect()
    found = _once_prepared(client, job)
    choices = [port, 0]
    try:
        client.open_socket(found, port, group=group, rank=rank).close()
    except NotFoundError as error:  # Its server may still be starting.
        say(f"warning: {error.message}")
        choices = [0]  # It may be on this very machine, and about to need the port.

    def listen(first: int, *others: int) -> "PortForward":
        try:
            return client.forward(found, port, local_port=first, group=group, rank=rank)
        except RefusedError as error:
            if others:
                return listen(*others)
            raise RefusedError(error.message, hint="--local-port 0 takes a free one") from None

    with listen(*(choices if local_port is None else [local_port])) as way_in:
        click.echo(way_in.url)
        say(f"forwarding to port {port} of job {found.id}; Ctrl-C ends that")
        if port == 8265:
            say(f"Ray's dashboard asks for the RAY_AUTH_TOKEN of: nodeagent ray env {found.id}")
        client.wait(found)
    say(f"job {found.id} has ended")


@click.command()
@_job
@json_option
def stacks(job: str, as_json: bool) -> None:
    """Show the Python stack of every rank and Ray actor. Those that are alike are shown once, the odd one first."""
    from nodeagent.cli.stack_report import describe

    client = connect()
    groups = client.stacks(_once_prepared(client, job))
    if as_json:
        print_json(groups)
    elif groups:
        click.echo(printable("\n\n".join(map(describe, groups))))
    else:
        say(f"job {job} has no actor and no running task")


def _once_prepared(client: "Client", name: str) -> "JobStatus":
    job = client.status(name)
    return await_start(client, job) if job.state == "preparing" and not is_array(job) else job


COMMANDS = (exec_, forward, stacks)
