"""`--target`, which sends a command to one of the backends in the user's config."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from nodeagent.cli.flags import given
from nodeagent.errors import RefusedError

if TYPE_CHECKING:
    from nodeagent.backends.targets import Target

# Beyond a fleet, whatever is not listed is refused, so that a new flag can never be silently ignored.
_HONOURED = {
    *("nodes", "gpus_per_node", "workers", "gpus_per_worker", "gpus", "ray"),
    *("extra", "dep_group", "requirements", "python", "build_env", "interpreter"),
    *("setup", "shell", "env", "env_file", "secret", "include", "name", "time", "dry_run"),
    *("as_json", "ended_too", "user", "state", "follow", "and_wait"),
}


def add_target(command: click.Command, action: str) -> None:
    """Beyond a fleet, the function `action` of `on_target` then runs in the command's place."""
    on_fleet = command.callback
    assert on_fleet is not None

    def callback(target: str | None, **values: Any) -> Any:
        if target is None:
            return on_fleet(**values)
        from nodeagent.backends.targets import find_target

        found, context = find_target(target), click.get_current_context()
        typed = {
            parameter: values[name]
            for parameter in command.params
            if (name := parameter.name) in values and context.get_parameter_source(name) is not ParameterSource.DEFAULT
        }
        _refuse_others(found, typed)
        if found.kind == "fleet":
            return on_fleet(**_with_defaults(values, found))
        from nodeagent.cli import on_target

        return getattr(on_target, action)(found, **{str(parameter.name): value for parameter, value in typed.items()})

    command.callback = callback
    text = "Use [targets.NAME] of your config: KubeRay, DGX Cloud or the fleet. Its jobs are Ray jobs."
    command.params.append(click.Option(["--target"], metavar="NAME", help=text))


def _refuse_others(target: "Target", typed: Mapping[click.Parameter, Any]) -> None:
    for parameter, value in typed.items():
        if parameter.name == "ray" and not value:
            raise RefusedError(f"the target {target.name} cannot honour --no-ray: a target's jobs are Ray jobs")
        if target.kind != "fleet" and isinstance(parameter, click.Option) and parameter.name not in _HONOURED:
            flag = max(parameter.secondary_opts if value is False else parameter.opts, key=len)
            raise RefusedError(f"the {target.kind} target {target.name} cannot honour {flag}", f"leave out {flag}")


def _with_defaults(values: Mapping[str, Any], target: "Target") -> dict[str, Any]:
    """The target's job flags go under those that were typed."""
    from nodeagent.model.options import JobOptions, as_flag, combine, read_layer

    defaults, unset = target.job_flags(), JobOptions()
    if "nodes" not in values:
        return dict(values)
    typed = read_layer({name: value for name, value in given(values).items() if hasattr(unset, name)}, as_flag)
    options = combine(defaults, typed)
    merged = {name: value for name in defaults if (value := getattr(options, name)) != getattr(unset, name)}
    kept = {name: value for name, value in (merged | {"ray": True}).items() if name in values}
    return {**values, **kept}
