"""Sources a job's set-up script."""

import os
import shutil
import subprocess
from collections.abc import Container, Mapping, Sequence

from nodeagent.agent.assignment import Assignment
from nodeagent.errors import NodeagentError
from nodeagent.model.spec import Setup

_LISTS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def source(setup: Setup, assignment: Assignment, env: Mapping[str, str], log_fd: int) -> dict[str, str]:
    """The variables that the script leaves exported."""
    text = os.fsencode(setup.text)
    script = assignment.code / (setup.path or "")
    # From its own place if possible, as scripts find their neighbours through BASH_SOURCE.
    if not script.is_file() or script.read_bytes() != text:
        script = assignment.workspace.scratch / "setup.sh"
        script.write_bytes(text)
    with open(os.memfd_create("exports"), "rb") as exports:
        dump = f"/usr/bin/env -0 >&{exports.fileno()}"  # Also on EXIT, for a script that ends with `exit 0`.
        # Not as $0, or the script would take itself to be run and not sourced; nor as $1, which `activate` would read.
        program = f'trap "{dump}" EXIT; script=$1; shift; source "$script" && {dump}'
        result = subprocess.run(
            [shutil.which("bash") or "/bin/bash", "-c", program, "bash", script],
            env=env,
            cwd=assignment.workdir,
            stdin=subprocess.DEVNULL,
            stdout=log_fd,
            stderr=log_fd,
            pass_fds=[exports.fileno()],
        )
        exports.seek(0)
        pairs = [os.fsdecode(entry).partition("=") for entry in exports.read().split(b"\0") if entry]
    if result.returncode != 0:
        raise NodeagentError(f"the set-up script ended with code {result.returncode}")
    if not pairs:
        raise NodeagentError("the set-up script replaced its shell, so its exports are lost", hint="without `exec`")
    return {name: value for name, _, value in pairs if name not in ("_", "SHLVL", "PWD", "OLDPWD")}


def carry_over(
    before: Mapping[str, str],
    after: Mapping[str, str],
    env: Mapping[str, str],
    own: Container[str],
    venv: Sequence[str],
) -> dict[str, str]:
    """Does to one group's `env` what the script did to `before`. The group's `own` variables stand.

    The folders of its `venv` come first on PATH, unless the script has chosen another Python.
    """
    result = dict(env)
    for name in (name for name in {*before, *after} if before.get(name) != after.get(name)):
        if name in _LISTS and name in after:
            old, new, ours = (list(filter(None, each.get(name, "").split(":"))) for each in (before, after, env))
            ahead = new[: new.index(old[0])] if old and old[0] in new else new
            result[name] = ":".join([*ahead, *ours, *(entry for entry in new[len(ahead) :] if entry not in old)])
        elif name in after and name not in own:
            result[name] = after[name]
        elif name not in own:
            result.pop(name, None)
    if shutil.which("python", path=before["PATH"]) == shutil.which("python", path=after.get("PATH", "")):
        result["PATH"] = ":".join(dict.fromkeys([*venv, *result["PATH"].split(":")]))
    return result
