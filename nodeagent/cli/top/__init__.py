"""`top`."""

import sys

import click

from nodeagent.cli.common import say


@click.command()
def top() -> None:
    """Watch the GPUs, the running jobs and the queue.

    Tab gives one of them the whole screen, arrows and page keys scroll it, and q quits.
    Into a pipe, this prints all of it once.
    """
    from nodeagent.cli.top import layout, live
    from nodeagent.client.fleet_feed import FleetFeed

    feed = FleetFeed(say)
    if sys.stdin.isatty() and sys.stdout.isatty():
        live.show(feed)
    else:
        for line in layout.everything(feed.overview):
            click.echo(layout.plain(line))
