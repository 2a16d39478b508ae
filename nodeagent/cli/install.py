"""The commands that set a host up."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from nodeagent.cli.common import say

if TYPE_CHECKING:
    from nodeagent.install.plan import Step

_dry_run_option = click.option("--dry-run", is_flag=True, help="Check, say what would be done, and change nothing.")


def _pairs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in given):
        raise click.BadParameter("must be NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given)


@click.command()
@click.option("--address", metavar="HOST", help="The name or IP by which others reach this host.")
@click.option("--port", type=click.IntRange(1024, 65533), metavar="N", help="The first of three. By default, 7700.")
@click.option("--output-root", metavar="DIR", help="Storage that all nodes share, for jobs' outputs.")
@click.option("--admin", metavar="USER", help="Whom the login line is for. By default, whoever ran sudo.")
@_dry_run_option
def init(address: str | None, port: int | None, output_root: str | None, admin: str | None, dry_run: bool) -> None:
    """Make this host a fleet's coordinator.

    Prints the line that joins a host, and the line that logs the admin in. Repeat it to apply a change to the config,
    or a new release.
    """
    from nodeagent.home import user_name
    from nodeagent.install import coordinator
    from nodeagent.install.places import Places

    places = Places.of("coordinator")
    admin = admin or (os.environ.get("SUDO_USER") if places.system else None) or user_name()
    _follow(coordinator.plan(places, address, port, output_root), dry_run)
    _note(coordinator.shortcomings(places))
    if dry_run:
        return
    if admin == "root":
        say("note: no job runs as root; for a login that can run them: nodeagent token create --user NAME --admin")
    invitations = coordinator.invite(places, admin)
    say("\nThe coordinator is up. On each GPU host, within an hour:")
    click.echo(f"  {invitations.join}")
    say(f"And as {admin}, wherever you work:")
    click.echo(f"  {invitations.login}")


@click.command()
@click.argument("coordinator", metavar="[HOST:PORT]", required=False)
@click.option("--token", metavar="TOKEN", help="From `init` or `token create --join`. With -, it is read from stdin.")
@click.option("--name", metavar="NAME", help="The node's name. By default, the host's.")
@click.option("--address", metavar="IP", help="For other nodes' workers. By default, the one towards the coordinator.")
@click.option("--label", "labels", multiple=True, callback=_pairs, metavar="K=V", help="Describes the node.")
@click.option("--env", multiple=True, callback=_pairs, metavar="K=V", help="For every worker on this node.")
@click.option("--run-as", metavar="ACCOUNT", help="Run all jobs under this account. By default, each submitter's.")
@click.option("--gpus", metavar="LIST", help="Manage only these, by index or UUID, as in CUDA_VISIBLE_DEVICES.")
@click.option("--simulate", metavar="NxG[:PROFILE]", help="Be one node of such a fleet, with G made-up GPUs.")
@_dry_run_option
def join(token: str | None, dry_run: bool, **flags: Any) -> None:
    """Make this host a node of a fleet.

    Repeat it, with no arguments, to apply a change to the config or a new release. Jobs run on meanwhile.
    """
    from nodeagent.install import agent, findings
    from nodeagent.install.places import Places

    if token == "-":
        token = sys.stdin.readline().strip()
    places = Places.of("agent")
    _follow(agent.plan(places, agent.Request(token=token, **flags)), dry_run)
    if not dry_run:
        node = findings.inventory(places.state)
        click.echo(findings.summary(node))
        _note(findings.troubles(node))
    _note(agent.shortcomings(places))


def _follow(steps: Iterable["Step"], dry_run: bool) -> None:
    if os.geteuid() == 0:
        os.umask(0o022)  # Under a stricter one, other accounts could not pass through the folders that are made.
    for step in steps:
        if dry_run:
            click.echo(f"would {step.what}")
        else:
            say(step.what)
            step.do()


def _note(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        say(f"note: {sentence}")


COMMANDS = (init, join)
