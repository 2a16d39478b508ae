"""Becomes the admin's health script, if it is safe to run: `python -m nodeagent.doctor.guard SCRIPT`.

It is a process of its own because the script may be on a mount that hangs.
"""

import os
import signal
import stat
import sys
from pathlib import Path


def open_to_others(path: Path) -> Path | None:
    """Return the first file, folder or link on the way to `path` through which anyone but root could change it."""
    for step in (*reversed(path.parents), path):
        found = step.lstat()
        if found.st_uid != 0:
            return step
        if stat.S_ISLNK(found.st_mode):
            if weak := open_to_others(step.parent / step.readlink()):
                return weak
        elif found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not _is_sticky_folder(found.st_mode):
            return step
    return None


def _is_sticky_folder(mode: int) -> bool:
    """Others can add to such a folder, but cannot replace what is root's."""
    return stat.S_ISDIR(mode) and bool(mode & stat.S_ISVTX)


def main(script: Path) -> None:
    try:
        script.stat()  # a loop of links ends here
        if os.geteuid() == 0 and (weak := open_to_others(script)):
            sys.exit(f"it was not run, as users other than root can change {weak}; use chown root and chmod go-w")
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the script would inherit that
            signal.signal(ignored, signal.SIG_DFL)
        os.chdir("/")
        os.execv(script, (script,))
    except OSError as error:
        sys.exit(f"{script} cannot be run: {error.strerror}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
