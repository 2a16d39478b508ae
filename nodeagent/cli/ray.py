"""Lasting Ray clusters, and pointing Ray's own tools at the fleet."""

import shlex
from typing import Any

import click

from nodeagent.cli.common import complete_job, connect, json_option, print_json, say
from nodeagent.cli.flags import given, job_flags_except
from nodeagent.cli.following import await_start
from nodeagent.errors import RefusedError


@click.group()
def ray() -> None:
    """Lasting Ray clusters, and `ray job submit`."""


@ray.command()
@click.argument("name")
@click.option("--address", metavar="HOST:PORT", help="Join this existing Ray head, with this shell's Ray token.")
@job_flags_except("stall", "ray", "name", "shell", "procs-per-node", "array", "max-running")
def start(name: str, address: str | None, **flags: Any) -> int:
    """Start a Ray cluster that stays up, as a job. Prints the job's id once it is ready."""
    from nodeagent.cli.report import outcome

    client = connect()
    job = client.start_ray(name, address=address, **given(flags))
    try:
        job = await_start(client, job)
    except KeyboardInterrupt:
        say(f"cancelling job {client.cancel(job).id}")
        raise
    if job.state != "running":
        say(outcome(job := client.wait(job)))
        return job.exit_code or 1
    if address is None:
        say(f'for Ray\'s own tools: eval "$(nodeagent ray env {shlex.quote(name)})"')
    click.echo(job.id)
    return 0


@ray.command()
@click.argument("name", shell_complete=complete_job)
def stop(name: str) -> None:
    """Stop a lasting cluster, or take its nodes away from the head that it joined."""
    client = connect()
    # Not simply the latest job of that name, which may be an ordinary one.
    clusters = [job for job in client.jobs() if name in (job.id, job.name) and not job.command]
    if clusters:
        client.wait(client.cancel(clusters[0]))
    elif (job := client.status(name)).command:
        raise RefusedError(f"job {job.id} is not a lasting cluster", hint=f"nodeagent cancel {job.id}")
    say(f"the cluster {name} is down")


@ray.command()
@click.argument("name", required=False, shell_complete=complete_job)
@json_option
def env(name: str | None, as_json: bool) -> None:
    """Print the variables that point Ray's own tools at a cluster or, with no NAME, at the fleet's queue.

    Use it as: eval "$(nodeagent ray env NAME)"
    """
    variables = connect().ray_env(name)
    if variables["RAY_ADDRESS"].startswith("https:"):
        say("Ray's tools also need the fleet's CA: nodeagent token ca > ca.pem; ray job submit --verify ca.pem ...")
    if as_json:
        print_json(variables)
    else:
        click.echo("\n".join(f"export {key}={shlex.quote(value)}" for key, value in variables.items()))
