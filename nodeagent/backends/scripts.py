"""The bash that does in a pod what the supervisor does on a node."""

import json
import re
from collections.abc import Iterable, Mapping
from shlex import join, quote
from typing import Any

from nodeagent.model.venv import VenvKind, VenvSpec

LIBRARY = ".nodeagent/lib"

_FIND_UV = """\
if ! command -v uv > /dev/null; then
    "$(command -v python3 || echo python)" -m pip install --quiet --target "$nodeagent_scratch/uv" uv || exit
    export PATH="$PATH:$nodeagent_scratch/uv/bin"
fi"""
_ENTER_VENV = """\
export PATH="$VIRTUAL_ENV/bin:$PATH" UV_NO_SYNC=1
if [ ! -x "$VIRTUAL_ENV/bin/ray" ]; then
    echo "error: the job's venv has no Ray; add ray[default] to its dependencies" >&2
    exit 1
fi"""
_FIND_LIBRARY = f"""\
if [ -d {LIBRARY} ] && ! python -c 'import nodeagent' 2> /dev/null; then
    export PYTHONPATH="$NODEAGENT_CODE_DIR/{LIBRARY}${{PYTHONPATH:+:$PYTHONPATH}}"
fi"""
# On a fleet a set-up script may end with `exit 0`. Here that would end the pod, and pass for the job's success.
_GUARD_EXIT = """\
nodeagent_shell=$BASHPID
exit() {
    local code=${1-$?}
    if [ "$code" = 0 ] && [ "$BASHPID" = "$nodeagent_shell" ]; then
        echo "error: the pre-Ray commands ended their shell before Ray started; use return, and not exit 0" >&2
        code=1
    fi
    builtin exit "$code"
}"""
_ROOT = 'export NODEAGENT_CODE_DIR="$PWD" RAY_ENABLE_UV_RUN_RUNTIME_ENV=0'


def prepare(venv: VenvSpec, workdir: str, setup: str) -> str:
    return _lines(_ROOT, *_venv(venv), _FIND_LIBRARY, *_set_up(workdir, setup))


def driver(command: str, workdir: str, runtime_env: Mapping[str, Any]) -> str:
    return _lines(_enter(workdir), _applying(runtime_env), _run(command))


def on_cluster(command: str, workdir: str, setup: str) -> str:
    return _lines(_ROOT, *_set_up(workdir, setup), _run(command))


def in_turn(commands: Iterable[str]) -> str:
    """A script to source, which ends at the first command that fails, with its code."""
    return _lines(*(f"eval {quote(command)} || return" for command in commands))


def _set_up(workdir: str, setup: str) -> list[str]:
    """In this shell, so that its exports and its limits last."""
    if not setup:
        return [_enter(workdir)]
    source = f"source /dev/fd/9 9<<< {quote(setup)}\nnodeagent_code=$?\nset +eu\nunset -f exit"
    check = '[ "$nodeagent_code" = 0 ] || exit "$nodeagent_code"'
    return [_enter(workdir), _GUARD_EXIT, source, check, _enter(workdir)]


def _applying(runtime_env: Mapping[str, Any]) -> str:
    """Gives a driver its runtime environment in the way that Ray's Jobs API does, unless that has started it."""
    if not runtime_env:
        return ""
    variables = {
        **{name: value for name, value in runtime_env.get("env_vars", {}).items() if name.isidentifier()},
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": dict(runtime_env), "metadata": {}}),
    }
    exports = " ".join(f"{name}={_expanding(value, name)}" for name, value in variables.items())
    return f'[ -n "${{RAY_JOB_CONFIG_JSON_ENV_VAR-}}" ] || export {exports}'


def _expanding(value: str, name: str) -> str:
    """A shell word in which ${NAME} is replaced, as Ray does for workers."""
    parts = [value] if name == "RAY_JOB_CONFIG_JSON_ENV_VAR" else re.split(r"\$\{([A-Za-z_]\w*)\}", value)
    return "".join(f'"${{{part}-}}"' if index % 2 else quote(part) for index, part in enumerate(parts))


def _venv(venv: VenvSpec) -> list[str]:
    if venv.kind is VenvKind.INTERPRETER:
        return [f'export PATH={quote(venv.path.rpartition("/")[0])}:"$PATH"']
    if not venv.needs_building:
        return []
    uv = join(["env", *(f"{name}={value}" for name, value in venv.build_env.items()), "UV_COMPILE_BYTECODE=1", "uv"])
    python = [f"--python={venv.python}"] if venv.python else []
    locked = ["--locked"] if venv.locked else []
    if venv.kind is VenvKind.PROJECT:
        options = [f"--project={venv.path}", *locked, *python]
        options += [*(f"--extra={name}" for name in venv.extras), *(f"--group={name}" for name in venv.dep_groups)]
        options += ["--no-default-groups"] * (not venv.default_groups) + ["--all-packages"] * venv.all_packages
        steps = [f"sync {join(options)}"]
    elif venv.kind is VenvKind.SCRIPT:
        steps = [f"sync --active {join([f'--script={venv.path}', *locked, *python])}"]
    else:
        steps = [f'venv --no-project {join(python)} "$VIRTUAL_ENV"', f"pip install -r {quote(f'./{venv.path}')}"]
    return [
        "nodeagent_scratch=$(mktemp -d) || exit",  # The pod's own: the code may lie on a volume that all pods share.
        _FIND_UV,
        'export UV_PROJECT_ENVIRONMENT="$nodeagent_scratch/venv" VIRTUAL_ENV="$nodeagent_scratch/venv"',
        *(f"{uv} {step} || exit" for step in steps),
        _ENTER_VENV,
    ]


def _enter(workdir: str) -> str:
    """The folder is made, since it is not in the archive if all its files are ignored."""
    folder = f'"$NODEAGENT_CODE_DIR"/{quote(workdir)}'
    return f"mkdir -p {folder} && cd {folder} || exit"


def _run(command: str) -> str:
    return f"export PYTHONUNBUFFERED=1\nexec bash -c {quote(command)}"


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines if line)
