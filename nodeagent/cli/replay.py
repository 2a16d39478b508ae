"""The `replay` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodeagent.cli.common import json_option, print_json, print_table, say
from nodeagent.errors import RefusedError
from nodeagent.model.units import counted

if TYPE_CHECKING:
    from nodeagent.replay.report import Report, Waits

_POLICIES = ("default", "fifo", "easy")
_FILE = click.Path(readable=False, path_type=Path)
_WAITS = ("JOBS", "MEAN WAIT", "P95 WAIT", "MAX WAIT", "MEAN WAIT, 16+ GPUS")


@click.command()
@click.argument("path", metavar="TRACE.csv", type=_FILE)
@click.option("--simulate", metavar="NxG", required=True, help="The fleet: N nodes with G GPUs each.")
@click.option(
    "--unit",
    type=click.Choice(["seconds", "minutes", "hours"], case_sensitive=False),
    default="minutes",
    show_default=True,
    help="Of the trace's times, and of the results.",
)
@click.option(
    "--policy",
    type=click.Choice(_POLICIES, case_sensitive=False),
    default="default",
    help="A fleet's own, strict arrival order, or EASY backfill.",
)
@click.option("--compare", is_flag=True, help="Show the other two policies beside it.")
@click.option("--timeline", metavar="FILE.svg", type=_FILE, help="Draw who held which GPUs, and the queue's length.")
@json_option
def replay(
    path: Path, simulate: str, unit: str, policy: str, compare: bool, timeline: Path | None, as_json: bool
) -> None:
    """Run the scheduler over a trace of jobs, in virtual time.

    The trace has the columns submit, duration and gpus, and may have time_limit and user.
    """
    from dataclasses import asdict

    from nodeagent.replay.report import summarize
    from nodeagent.replay.timeline import draw
    from nodeagent.replay.trace import UNIT_SECONDS, Fleet, read_trace
    from nodeagent.scheduler import replay as engine

    fleet, trace = Fleet.parse(simulate), read_trace(path, unit)
    trace.check_fits(fleet)
    if timeline is not None:
        _check_destination(timeline)
    if trace.without_gpus:
        say(f"left out {counted(trace.without_gpus, 'job')} with no GPU")

    policies = dict.fromkeys([policy, *_POLICIES] if compare else [policy])
    runs = {name: engine.replay(trace.jobs, fleet.nodes, fleet.gpus, name) for name in policies}
    reports = {name: summarize(runs[name], fleet.nodes * fleet.gpus, UNIT_SECONDS[unit]) for name in policies}
    if as_json:
        others = {"compare": {name: reports[name] for name in policies if name != policy}} if compare else {}
        print_json({"policy": policy, "unit": unit, **asdict(reports[policy]), **others})
    else:
        _print(reports, policy, unit)
    if timeline is not None:
        title = f"{path.name} on {fleet.nodes}x{fleet.gpus}, {policy} policy"
        timeline.write_text(draw(runs[policy], fleet, unit, title), encoding="utf-8")


def _check_destination(timeline: Path) -> None:
    """Before the replay, which may take minutes. The suffix also keeps a slip from overwriting a trace."""
    if timeline.suffix.lower() != ".svg":
        raise RefusedError(f"the timeline is an SVG picture, and {timeline} is not named so", "--timeline timeline.svg")
    if not timeline.parent.is_dir():
        raise RefusedError(f"cannot write {timeline}: there is no folder {timeline.parent}")


def _print(reports: Mapping[str, "Report"], policy: str, unit: str) -> None:
    print_table(
        ["POLICY", *_WAITS, "UTILIZATION"],
        ([name, *_cells(report), f"{report.utilization:.1%}"] for name, report in reports.items()),
    )
    report = reports[policy]
    if report.users:
        click.echo()
        print_table(
            ["USER", *_WAITS, "GPU TIME"],
            ([user or None, *_cells(waits), _time(waits.gpu_time)] for user, waits in report.users.items()),
        )
    cut = f"; {counted(report.timed_out, 'job')} ran into the time limit" if report.timed_out else ""
    say(f"times are in {unit}{cut}")


def _cells(waits: "Waits") -> list[object]:
    return [waits.jobs, *map(_time, (waits.mean_wait, waits.p95_wait, waits.max_wait, waits.mean_wait_large))]


def _time(time: float | None) -> str | None:
    if time is None:
        return None
    return f"{time:.2g}" if time < 1 else f"{time:.1f}".removesuffix(".0")
