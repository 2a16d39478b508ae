"""All the commands, and how errors become exit codes."""

import click

from nodeagent.cli import access, daemons, doctor, fleet, inside, install, jobs, launch, local, ray, replay, venv
from nodeagent.cli.targets import add_target
from nodeagent.errors import NodeagentError, RefusedError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="nodeagent")
def cli() -> None:
    """Run training jobs on plain GPU hosts."""


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the shell completion script.

    In your shell's start-up file: eval "$(nodeagent completion bash)"
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(cli, {}, "nodeagent", "_NODEAGENT_COMPLETE").source())


for command in (
    *launch.COMMANDS,
    *jobs.COMMANDS,
    *inside.COMMANDS,
    *fleet.COMMANDS,
    *install.COMMANDS,
    *access.COMMANDS,
    doctor.doctor,
    *daemons.COMMANDS,
    local.local,
    ray.ray,
    replay.replay,
    venv.venv,
):
    cli.add_command(command)

for name in ("run", "submit", "jobs", "status", "logs", "wait", "cancel"):
    add_target(cli.commands[name], name)
for name in ("start", "stop", "env"):
    add_target(ray.ray.commands[name], f"ray_{name}")


def dispatch() -> int:
    try:
        return cli(prog_name="nodeagent", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 130
    except NodeagentError as error:
        click.echo(f"error: {error}", err=True)
        return 2 if isinstance(error, RefusedError) else 1
    except OSError as error:
        click.echo(f"error: {error.filename or 'a file or folder'}: {error.strerror or error}", err=True)
        return 1
