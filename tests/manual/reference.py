"""Writes the tables of docs/reference.md that come from the CLI: python -m tests.manual.reference"""

import re
from collections import defaultdict

import click

from nodeagent.cli.commands import cli
from nodeagent.cli.flags import HELP
from tests.support.wheels import REPO

PAGE = REPO / "docs/reference.md"


def commands(group=cli, path=()):
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def options(command):
    """Each as `--help` shows it, less the bounds of a number: its spelling, and its meaning."""
    records = (
        each.get_help_record(click.Context(command)) for each in command.params if isinstance(each, click.Option)
    )
    return [
        (flag, " ".join(re.sub(r"\[\d+<=x<=\d+\]", "", meaning).split())) for flag, meaning in filter(None, records)
    ]


def current(text):
    """The page, with the first table under each of these headings made anew."""
    for heading, rows in {"Commands": _commands(), "Job flags": _job_flags(), "Other flags": _other_flags()}.items():
        before = re.search(rf"^## {heading}\n(?s:.*?)^\|---.*\n", text, re.MULTILINE).end()
        after = re.compile(r"(\|.*\n)*").match(text, before).end()
        table = "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)
        text = text[:before] + table + text[after:]
    return text


def _commands():
    for name, command in commands():
        _, *arguments = command.collect_usage_pieces(click.Context(command))
        yield f"`{' '.join([name, *arguments])}`", " ".join(command.help.split("\n\n")[0].split())


def _job_flags():
    repeatable = {each.opts[0] for each in cli.commands["submit"].params if each.multiple}
    for flag, meaning in options(cli.commands["submit"]):
        if _name(flag) in HELP:
            yield f"`{flag}`", meaning + " It can be repeated." * (flag.split()[0] in repeatable)


def _other_flags():
    job_flags = {(flag, meaning) for flag, meaning in options(cli.commands["submit"]) if _name(flag) in HELP}
    takers = defaultdict(list)
    for name, command in commands():
        for option in options(command):
            if option not in job_flags or name not in ("run", "submit", "ray start"):
                takers[option].append(f"`{name}`")
    for (flag, meaning), names in sorted(takers.items(), key=lambda item: (len(item[1]) > 3, item[1][0])):
        yield ", ".join(names), f"`{flag}`", meaning


def _name(flag):
    return flag.split()[0].removeprefix("--")


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text()))
