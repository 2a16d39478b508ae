"""Runs the admin's health script, whose failure keeps new work off the node."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator

from nodeagent.doctor import bounded

PENDING = "the health script has not finished its first run"

_MIN_INTERVAL = 0.1
_MIN_PATIENCE, _MAX_PATIENCE = 2.0, 60.0
_KEPT_OUTPUT = 4096
_MAX_REASON = 300
_INHERITED = ("HOME", "PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


async def verdicts(script: str, interval: float, node: str) -> AsyncIterator[str | None]:
    """Yield why the node is unhealthy, or None if it is not: at once, and then `interval` seconds after each run."""
    command = [sys.executable, "-P", "-m", "nodeagent.doctor.guard", script]
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"NODEAGENT_NODE": node}
    patience = min(max(interval, _MIN_PATIENCE), _MAX_PATIENCE)
    while True:
        try:
            verdict = _judge(await bounded.run(command, patience, _KEPT_OUTPUT, env), patience)
        except OSError as error:
            verdict = f"the health script cannot be started: {error.strerror}"
        yield verdict
        await asyncio.sleep(max(interval, _MIN_INTERVAL))


def _judge(outcome: bounded.Outcome, patience: float) -> str | None:
    if outcome.code == 0:
        return None
    if outcome.code is None:
        return f"the health script did not finish within {patience:g} s"
    ending = f"it died of signal {-outcome.code}" if outcome.code < 0 else f"it exited with code {outcome.code}"
    said = "".join(c if c.isprintable() else " " for c in outcome.last_line[:_MAX_REASON])
    return f"the health script failed: {said or ending}"
