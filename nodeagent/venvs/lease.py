"""Ends the use of a thin venv that nobody removes in time: Ray's session, or a lasting cluster, outlives its jobs.

The lease is a file in the thin venv. Its time lies ahead until a Python starts there, and each that does holds a
shared lock on it. It is over once that time has passed and no lock is held.
"""

import os
import time
from pathlib import Path

from nodeagent.venvs import disk

_FILE = "lease"
_FIRST_START = 86_400  # Seconds. The workers wait for the build on their slowest node.
_HOLD = "import fcntl, os; fcntl.flock(os.open({path!a}, os.O_RDONLY), fcntl.LOCK_SH); os.utime({path!a})\n"


def grant(thin: Path) -> None:
    """From now on `thin` is in use only until the Pythons that start in it have all exited."""
    draft, deadline = thin / f"{_FILE}.draft", time.time() + _FIRST_START
    draft.touch()
    os.utime(draft, (deadline, deadline))
    draft.rename(thin / _FILE)
    for site in thin.glob("lib/*/site-packages"):
        (site / "nodeagent_lease.pth").write_text(_HOLD.format(path=str(thin / _FILE)))


def is_over(thin: Path) -> bool:
    try:
        # In this order, since a Python takes the lock before it resets the time.
        return (thin / _FILE).stat().st_mtime <= time.time() and not disk.is_locked(thin / _FILE)
    except OSError:
        return False
