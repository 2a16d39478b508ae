"""`run` and `submit`, and the schema of their job files."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodeagent.cli.common import connect, print_json, say
from nodeagent.cli.flags import given, job_flags_except
from nodeagent.cli.following import follow

if TYPE_CHECKING:
    from nodeagent.client.client import Client

_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_command = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND...")
_dry_run = click.option(
    "--dry-run", is_flag=True, help="Show what would be sent, and where it would run; send nothing."
)
_file = click.option(
    "-f",
    "--file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="A job file, in YAML. Flags override it.",
)


@click.command(context_settings=_TAKES_A_COMMAND)
@_file
@job_flags_except()
@click.option("--simulate", metavar="NxG[:PROFILE]", help="Use an embedded fleet of N nodes with G made-up GPUs each.")
@click.option("--tty", is_flag=True, help="Give the first worker this terminal, as for: run --tty -- bash")
@_dry_run
@_command
def run(command: Sequence[str], file: Path | None, simulate: str | None, tty: bool, dry_run: bool, **flags: Any) -> int:
    """Run a job, show its output, and exit with its code.

    Ctrl-C cancels the job. With no fleet up, an embedded one runs it in place, on this machine's GPUs.
    """
    from nodeagent.client.client import Client
    from nodeagent.client.locating import fleet_is_up
    from nodeagent.home import Home

    on_a_fleet = simulate is None and fleet_is_up()
    if dry_run:
        if not on_a_fleet:
            say("this would run in place, on an embedded fleet; on any other, these files would ship")
        if simulate is None:
            return _rehearse(connect() if on_a_fleet else None, command, file, given(flags))
        with Client.embedded(simulate, progress=say) as client:
            client._sender.forced_flags.clear()
            return _rehearse(client, command, file, given(flags))
    if tty:
        from nodeagent.cli.interactive import attend, this_terminal

        with connect() if on_a_fleet else Client.embedded(simulate, progress=say) as client:
            return attend(client, client._submit_with(this_terminal(), command, file, **given(flags)))
    if on_a_fleet:
        client = connect()
        return follow(client, client.submit(command, file=file, **given(flags)), [signal.SIGINT], keep_in=None)
    with Client.embedded(simulate, progress=say) as client:
        job = client.submit(command, file=file, **given(flags))
        # This fleet ends with us, so there is no detaching from it, and its logs must be kept elsewhere.
        fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is not signal.SIG_IGN]
        return follow(client, job, [signal.SIGINT, *fatal], keep_in=Home.current().data / "logs" / job.id)


@click.command(context_settings=_TAKES_A_COMMAND)
@_file
@job_flags_except()
@_dry_run
@_command
def submit(command: Sequence[str], file: Path | None, dry_run: bool, **flags: Any) -> int:
    """Queue a job or an array, print its id, and return."""
    from nodeagent.client.locating import fleet_is_up

    if dry_run:
        return _rehearse(connect() if fleet_is_up() else None, command, file, given(flags))
    job = connect().submit(command, file=file, **given(flags))
    click.echo(job.id)
    if job.reason_code == "dependency_failed":
        say(f"warning: job {job.id} will not run: {job.reason}")
    return 0


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files."""
    from nodeagent.cli.schema import job_schema

    print_json(job_schema())


def _rehearse(client: "Client | None", command: Sequence[str], file: Path | None, flags: Mapping[str, Any]) -> int:
    from nodeagent.cli.rehearsal import rehearse

    for line in rehearse(client, command, file, flags):
        click.echo(line)
    return 0


COMMANDS = (run, submit, schema)
