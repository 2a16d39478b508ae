"""The commands about nodes, GPUs and the coordinator."""

import click

from nodeagent.cli.common import connect, json_option, marked, one_line, print_json, print_table, say
from nodeagent.cli.top import top
from nodeagent.cli.usage import usage
from nodeagent.model.units import format_size

_target = click.argument("target", metavar="NODE[:GPU]")


@click.command()
@json_option
def nodes(as_json: bool) -> None:
    """List the nodes."""
    found = connect().nodes()
    if as_json:
        print_json(found)
        return
    rows = [
        [
            marked(n.name, n.simulated),
            n.state,
            f"{n.free_gpus}/{n.gpus}",
            f"{n.cpus:g}",
            format_size(n.memory_bytes),
            n.reason,
        ]
        for n in found
    ]
    print_table(["NAME", "STATE", "FREE GPUS", "CPUS", "MEMORY", "REASON"], rows)


@click.command()
@json_option
def gpus(as_json: bool) -> None:
    """List the GPUs, and who holds them."""
    found = connect().gpus()
    if as_json:
        print_json(found)
        return
    rows = [
        [g.node, g.index, marked(g.model, g.simulated), format_size(g.memory_bytes), g.state, g.job, g.reason]
        for g in found
    ]
    print_table(["NODE", "GPU", "MODEL", "MEMORY", "STATE", "JOB", "REASON"], rows)


@click.command()
@_target
@click.option("--reason", metavar="TEXT", help="For `nodes` and `gpus` to show.")
@click.option(
    "--deadline", metavar="TIME", help="Stop the jobs that are still there after this long, such as 0s or 2h."
)
def drain(target: str, reason: str | None, deadline: str | None) -> None:
    """Keep new work off a node, or off one GPU, until `resume`."""
    connect().drain(target, reason=reason, deadline=deadline)
    say(f"{target} takes no new work; its jobs {f'are stopped in {deadline}' if deadline else 'may finish'}")


@click.command()
@_target
def resume(target: str) -> None:
    """End a node's drain or, if it has none, its GPUs' drains and quarantines; or those of one GPU."""
    client = connect()
    before = client.gpus()
    node = client.resume(target)
    after = {gpu.uuid: gpu.reason for gpu in client.gpus()}
    for gpu in before:
        if gpu.node == node.name and gpu.reason and gpu.state != "foreign":
            change = "is still out of service" if after.get(gpu.uuid) == gpu.reason else "is resumed; it had been out"
            say(one_line(f"GPU {gpu.index} {change}: {gpu.reason}"))
    say(f"{node.name} is {node.state}")


@click.command()
@click.argument("node")
def forget(node: str) -> None:
    """Declare an unreachable node dead.

    Its jobs fail, or are retried elsewhere; one with --lease still waits for that to run out.
    Should it return, what is left of them there is stopped.
    """
    connect().forget(node)
    say(f"{node} is forgotten")


@click.command()
@click.argument("destination", metavar="[DEST]", default=".", type=click.Path(readable=False))
def backup(destination: str) -> None:
    """Copy the coordinator's live database to a file, or into a folder, and print its path."""
    click.echo(connect().backup(destination))


COMMANDS = (top, usage, nodes, gpus, drain, resume, forget, backup)
