"""`login`, `logout`, `token` and `web`."""

import sys
import time

import click

from nodeagent.cli.common import connect, json_option, print_json, print_table, say
from nodeagent.cli.web import web
from nodeagent.errors import RefusedError


@click.command()
@click.argument("address", metavar="HOST:PORT")
@click.option("--token", metavar="TOKEN", help="By default it is asked for, or read from standard input.")
@click.option("--dry-run", is_flag=True, help="Check the fleet and the token; store nothing.")
def login(address: str, token: str | None, dry_run: bool) -> None:
    """Make a fleet the one that your commands use."""
    from contextlib import closing

    from nodeagent.client.connection import Connection
    from nodeagent.client.locating import read_address, read_token, save_login, verified
    from nodeagent.home import Home
    from nodeagent.wire.v1 import coordinator_pb2 as pb

    address = read_address(address, "the address")
    if token is None:
        token = click.prompt("token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read(4096)
    target = verified(address, read_token(token or "", "what was given"))
    with closing(Connection(lambda: target, say)) as connection:
        fleet = connection.call("GetFleet", pb.GetFleetRequest)
    who = f"{address} as {fleet.user}, {'an admin' if fleet.role == pb.ROLE_ADMIN else 'a member'}"
    if dry_run:
        say(f"would log in to {who}, and write {Home.current().login_file}")
        return
    save_login(target)
    say(f"logged in to {who}")


@click.command()
def logout() -> None:
    """Forget your login. Its token stays good until it is revoked."""
    from nodeagent.home import Home

    path = Home.current().login_file
    say("logged out" if path.exists() else "you are not logged in")
    path.unlink(missing_ok=True)


@click.group()
def token() -> None:
    """Users' tokens, and nodes' certificates."""


@token.command()
@click.option("--user", metavar="NAME", help="For this user: the name of their Unix account on the nodes.")
@click.option("--admin", is_flag=True, help="With --user: an admin's, and not a member's.")
@click.option("--join", is_flag=True, help="For hosts that are to become nodes.")
@click.option("--monitor", is_flag=True, help="For Prometheus, which can then list the agents and do nothing else.")
@click.option("--expires", metavar="TIME", help="After this long.  [default: 1h with --join, else never]")
def create(user: str | None, admin: bool, join: bool, monitor: bool, expires: str | None) -> None:
    """Make a token and print it. It cannot be shown again."""
    if [user is not None, join, monitor].count(True) != 1 or (admin and user is None):
        raise RefusedError("a token is for one of --user NAME [--admin], --join and --monitor")
    role = "join" if join else "monitor" if monitor else "admin" if admin else "member"
    made = connect().create_token(role, user=user, expires=expires)
    click.echo(made.token)
    if not monitor:
        say(f"to use it: {'sudo nodeagent join' if join else 'nodeagent login'} {made.address} --token TOKEN")


@token.command("list")
@json_option
def list_credentials(as_json: bool) -> None:
    """List the tokens and certificates that are good: everyone's for an admin, or else your own."""
    found = connect().credentials()
    if as_json:
        print_json(found)
        return
    rows = [[each.id, each.role, each.name, _day(each.created_at), _day(each.expires_at)] for each in found]
    print_table(["ID", "ROLE", "NAME", "CREATED", "EXPIRES"], rows)


@token.command()
@click.argument("credential", metavar="[ID]", required=False)
@click.option(
    "--user", metavar="NAME", help="All that this user holds, or made for hosts or Prometheus. Their jobs run on."
)
@click.option("--node", metavar="NAME", help="This node's certificate. It is cut off, and must join again.")
def revoke(credential: str | None, user: str | None, node: str | None) -> None:
    """Revoke tokens, or a node's certificate, at once."""
    for each in connect().revoke(credential, user=user, node=node):
        say(f"revoked {each.id}: {each.role} {each.name}")


@token.command()
def ca() -> None:
    """Print the certificate of the fleet's CA, for Prometheus and for `ray job submit --verify`."""
    from nodeagent.client.locating import default_fleet

    if (certificate := default_fleet()().ca) is None:
        raise RefusedError("this fleet has no TLS")
    click.echo(certificate, nl=False)


def _day(when: float | None) -> str | None:
    return None if when is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


COMMANDS = (login, logout, token, web)
