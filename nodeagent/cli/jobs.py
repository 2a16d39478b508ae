"""The commands about jobs that exist."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nodeagent.cli.common import complete_job, connect, json_option, print_json, print_table, say
from nodeagent.cli.following import await_start, is_array, of_one_job, show_logs
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.units import format_duration, listed

if TYPE_CHECKING:
    from nodeagent.client.client import Client
    from nodeagent.model.status import JobStatus

_job = click.argument("job", shell_complete=complete_job)
_attempt = click.option("--attempt", type=click.IntRange(1, 2**31 - 1), metavar="N", help="By default, the latest.")
_jobs = click.argument("names", nargs=-1, required=True, metavar="JOB...", shell_complete=complete_job)


@click.command()
@click.option("--all", "ended_too", is_flag=True, help="Those that have ended too.")
@click.option("--user", metavar="NAME", help="Only this user's.")
@click.option("--state", metavar="STATE", multiple=True, help="Only those in this state, such as queued or failed.")
@click.option("--name", metavar="NAME", help="Only those with this name, which may be a glob.")
@click.option("--array", metavar="JOB", shell_complete=complete_job, help="Each job of this array, ended or not.")
@json_option
def jobs(
    ended_too: bool, user: str | None, state: Sequence[str], name: str | None, array: str | None, as_json: bool
) -> None:
    """List the jobs that are queued or running. An array takes one row."""
    from nodeagent.cli.arrays import folded
    from nodeagent.cli.report import print_jobs

    found = connect().jobs(all=ended_too, user=user, state=state, name=name, array=array)
    if as_json:
        print_json([{k: v for k, v in vars(job).items() if k not in ("workers", "nodes", "attempts")} for job in found])
    else:
        print_jobs(found if array else folded(found))


@click.command()
@_job
@json_option
def status(job: str, as_json: bool) -> None:
    """Show a job: its state, its first failure, its workers, its attempts. Or an array, and its jobs."""
    from nodeagent.cli.report import details, elapsed, print_jobs, print_workers

    client = connect()
    found = client.status(job)
    if as_json:
        print_json(found)
        return
    click.echo("\n".join(details(found)))
    if is_array(found):
        click.echo()
        print_jobs(client.jobs(array=found))
    if found.workers:
        click.echo()
        print_workers(found)
    if len(found.attempts) > 1 or (found.attempts and not found.nodes):
        click.echo()
        rows = [[a.number, elapsed(a), listed(a.nodes), a.reason] for a in found.attempts]
        print_table(["ATTEMPT", "TIME", "NODES", "REASON"], rows)


@click.command()
@_job
@click.option("--group", metavar="NAME", help="Only this worker group.")
@click.option(
    "--rank",
    type=click.IntRange(0, 2**31 - 1),
    metavar="R",
    help="Only this worker, byte for byte: by default, of the first group.",
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@_attempt
def logs(job: str, group: str | None, rank: int | None, follow: bool, attempt: int | None) -> None:
    """Print a job's output."""
    client = connect()
    found = client.status(job)
    if attempt and attempt > max(len(found.attempts), 1):
        raise NotFoundError(f"job {found.id} has no attempt {attempt}; it has had {len(found.attempts)}")
    chunks = client.logs(found, group=group, rank=rank, follow=follow, attempt=attempt)
    if found.started_at is None and not found.state.ended and not is_array(found):
        if follow:
            found = await_start(client, found)
        else:
            say(f"job {found.id} has not started: {found.reason}")  # Its set-up script may have something to say.
    shown = [worker for worker in found.workers if group in (None, worker.group)]
    show_logs(of_one_job(chunks), plain=rank is not None or len(shown) == 1)


@click.command()
@_job
@click.option("--time", "limit", metavar="TIME", help="A new time limit, counted from the attempt's start.")
@click.option("--priority", metavar="N", help="A new priority.")
@click.option("--release", is_flag=True, help="Let it start, though it was restored from a backup.")
def update(job: str, limit: str | None, priority: str | None, release: bool) -> None:
    """Change a job that has not ended."""
    if limit is None and priority is None and not release:
        raise RefusedError("there is nothing to change", hint="--time 8h, or --priority 10")
    found = connect().update(job, time=limit, priority=priority, release=release)
    allowed = f", with a time limit of {format_duration(found.time_limit)}" if found.time_limit else ""
    level = "" if priority is None else f", at priority {found.priority}"
    say(f"job {found.id} is {found.state}{level}{allowed}")
    if limit and (away := [node.name for node in found.nodes if node.unreachable]):
        say(f"warning: the old limit holds on {', '.join(away[:4])} for as long as that is unreachable")


@click.command()
@_jobs
def wait(names: Sequence[str]) -> int:
    """Wait for jobs to end. Exits with the first code that is not 0."""
    client = connect()
    return next(filter(None, _wait(client, [client.status(name) for name in names])), 0)


@click.command()
@_jobs
@click.option("--wait", "and_wait", is_flag=True, help="Return only once they have ended.")
def cancel(names: Sequence[str], and_wait: bool) -> None:
    """Stop jobs: SIGTERM, their grace period, then SIGKILL."""
    client = connect()
    found = [client.status(name) for name in names]  # First, so that a mistyped name cancels nothing.
    # The queue first, from its end, or one cancel would start a job that the next is for.
    for job in sorted(found, key=lambda job: (job.state != "queued", -job.submitted_at)):
        say(f"job {job.id} has already ended" if job.state.ended else f"job {job.id} is {client.cancel(job).state}")
    if and_wait:
        _wait(client, found)


def _wait(client: "Client", found: Sequence["JobStatus"]) -> list[int | None]:
    from nodeagent.cli.report import outcome

    codes = []
    for job in found:
        say(outcome(ended := client.wait(job)))
        codes.append(ended.exit_code)
    return codes


@click.command()
@click.argument("source", metavar="JOB:PATH", shell_complete=complete_job)
@click.argument("destination", metavar="DEST", type=click.Path(readable=False))
@click.option("--node", metavar="NAME", help="Only from this node. By default, all nodes' files are merged.")
@_attempt
def cp(source: str, destination: str, node: str | None, attempt: int | None) -> None:
    """Fetch a file or a folder from a job.

    PATH is relative to the folder that the job started in, or else to its output folder. JOB: alone is the whole
    output folder.
    """
    job, colon, path = source.partition(":")
    if not colon:
        raise RefusedError(f"{source!r} is not JOB:PATH", hint=f"nodeagent cp {source}:results.json .")
    connect().copy(job, path, destination, node=node, attempt=attempt)


COMMANDS = (jobs, status, logs, wait, cancel, update, cp)
