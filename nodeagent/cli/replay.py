"""The `replay` command."""

import click


@click.command()
def replay() -> None:
    """Run the scheduler over a trace of jobs, in virtual time."""
