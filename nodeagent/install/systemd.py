"""Runs a daemon as a systemd service."""

import re
import subprocess
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from nodeagent.daemon import READY_STATUS
from nodeagent.errors import NodeagentError
from nodeagent.install import program
from nodeagent.install.places import Places, Role
from nodeagent.install.plan import Step
from nodeagent.statedir import write_atomically

_READY_TIMEOUT = 60.0


def is_running() -> bool:
    return Path("/run/systemd/system").is_dir()  # As sd_booted(3) does.


def steps(places: Places, flags: Sequence[str]) -> list[Step]:
    name = _unit_name(places.role)
    path = Path("/etc/systemd/system", name)
    text = unit(places.role, [*program.command(), *places.arguments, "--state-dir", str(places.state.path), *flags])
    start = Step(f"{'restart' if places.state.owner() else 'start'} {name}, and enable it", lambda: _restart(name))
    if path.exists() and path.read_text() == text:
        return [start]
    return [Step(f"write {path}", lambda: _write(path, text)), start]


def unit(role: Role, command: Sequence[str]) -> str:
    """The unit that is shipped, made to run this command."""
    shipped = files("nodeagent.install").joinpath("units", _unit_name(role)).read_text()
    return re.sub(r"(?m)^ExecStart=.*", lambda _: f"ExecStart={' '.join(map(_quoted, command))}", shipped)


def _unit_name(role: Role) -> str:
    return f"nodeagent-{role}.service"


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.:+-]+", word):
        return word
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", word).replace("%", "%%") + '"'


def _write(path: Path, text: str) -> None:
    write_atomically(path, text, durable=True)
    path.chmod(0o644)


def _restart(name: str) -> None:
    """Returns once the daemon is of use, which for an agent is later than systemd counts it as started."""
    began, deadline = time.time(), time.monotonic() + _READY_TIMEOUT
    _run("systemctl", "enable", name)  # This reloads the units too.
    if subprocess.run(["systemctl", "restart", name], capture_output=True).returncode != 0:
        raise _failure(name, "did not start", began)
    while True:
        shown = _run("systemctl", "show", "--property=ActiveState,StatusText", name).splitlines()
        if "ActiveState=active" not in shown:
            raise _failure(name, "stopped", began)
        if f"StatusText={READY_STATUS}" in shown:
            return
        if time.monotonic() > deadline:
            raise _failure(name, f"has not connected in {_READY_TIMEOUT:.0f} s", began)
        time.sleep(0.1)


def _failure(name: str, what: str, since: float) -> NodeagentError:
    subprocess.run(["journalctl", "--sync"], capture_output=True)
    journal = ["journalctl", "--quiet", "--output=cat", f"--identifier={Path(name).stem}", f"--since=@{since:.6f}"]
    said = subprocess.run(journal, capture_output=True, text=True, errors="replace").stdout.strip()
    last = said.rpartition("error: ")[2][-2000:] or "it said nothing"
    return NodeagentError(f"{name} {what}, and keeps trying: {last}", hint=f"journalctl -u {name}")


def _run(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise NodeagentError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout
