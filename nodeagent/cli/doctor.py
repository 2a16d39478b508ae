"""The `doctor` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nodeagent.cli.common import connect, json_option, print_json, print_table, say
from nodeagent.model.units import counted

if TYPE_CHECKING:
    from nodeagent.model.status import Finding


@click.command()
@click.option("--all", "whole_fleet", is_flag=True, help="Have every agent check its node, and its way to others.")
@json_option
def doctor(whole_fleet: bool, as_json: bool) -> int:
    """Check this machine, or the whole fleet, and say how to fix what is wrong.

    Exits with 1 if a check fails. Warnings do not count.
    """
    from nodeagent.model.status import Severity

    findings = connect().diagnose() if whole_fleet else _examine_this_machine()
    severities = [finding.severity for finding in findings]
    if as_json:
        print_json(findings)
    else:
        _print(findings)
        failures, warnings = severities.count(Severity.FAILURE), severities.count(Severity.WARNING)
        say(f"{counted(failures, 'failure')}, {counted(warnings, 'warning')}" if findings else "the fleet has no nodes")
    return int(Severity.FAILURE in severities)


def _examine_this_machine() -> list["Finding"]:
    import asyncio
    import os

    from nodeagent.config import load_config
    from nodeagent.doctor.checkup import examine
    from nodeagent.doctor.subject import Subject
    from nodeagent.home import Home, host_name
    from nodeagent.install.places import Places

    home, installed = Home.current(), Places.of("agent")
    has_joined = installed.config.exists()
    config = load_config(installed.config if has_joined else None).agent
    if has_joined:
        say("the limits are this shell's; `nodeagent doctor --all` checks those of the agent and its jobs")
    subject = Subject(
        config.name or host_name(),
        folders=(str(installed.state.path if has_joined else home.state), config.cache_dir or str(home.node_cache())),
        min_free_disk=config.min_free_disk,
        gpu_timeout=config.gpu_timeout,
        uv={**os.environ, **config.env}.get("NODEAGENT_UV"),
        shared=config.run_as is not None,
    )
    return asyncio.run(examine(subject))


def _print(findings: Sequence["Finding"]) -> None:
    rows = []
    for finding in findings:
        rows.append([finding.node, finding.check, finding.severity, finding.detail])
        if finding.fix:
            rows.append(["", "", "", f"fix: {finding.fix}"])
    print_table(["NODE", "CHECK", "RESULT", "DETAIL"], rows)
