"""`usage`."""

import sys
import time

import click

from nodeagent.cli.common import connect, json_option, print_json, print_table
from nodeagent.errors import RefusedError


@click.command()
@click.option("--since", default="30d", metavar="WHEN", show_default=True, help="A date, or a duration before now.")
@click.option("--until", metavar="WHEN", help="Likewise. A date means its start.  [default: now]")
@click.option("--by", type=click.Choice(["day", "week", "month"], case_sensitive=False), help="Split the time up.")
@click.option("--user", metavar="NAME", help="Only this user.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(since: str, until: str | None, by: str | None, user: str | None, as_csv: bool, as_json: bool) -> None:
    """Show GPU hours by user: allocated, and actually busy."""
    if as_csv and as_json:
        raise RefusedError("--csv cannot be combined with --json")
    found = [row for row in connect().usage(since=since, until=until, by=by) if user in (None, row.user)]
    found.sort(key=lambda row: (row.start, -row.allocated_hours))
    if as_json:
        print_json(found)
    elif as_csv:
        import csv

        out = csv.writer(sys.stdout, lineterminator="\n")
        out.writerow(["user", "start", "end", "allocated_hours", "busy_hours", "jobs"])
        for row in found:
            times = (_local(each, "%Y-%m-%dT%H:%M:%S%z") for each in (row.start, row.end))
            out.writerow([row.user, *times, f"{row.allocated_hours:.6f}", f"{row.busy_hours:.6f}", row.jobs])
    else:
        rows = (
            [
                *(_local(row.start, "%Y-%m-%d"), row.user, f"{row.allocated_hours:.2f}", f"{row.busy_hours:.2f}"),
                *(f"{row.busy_hours / row.allocated_hours:.0%}", row.jobs),
            ]
            for row in found
        )
        print_table(["FROM", "USER", "GPU HOURS", "BUSY HOURS", "BUSY", "JOBS"], rows)


def _local(when: float, layout: str) -> str:
    return time.strftime(layout, time.localtime(when))
