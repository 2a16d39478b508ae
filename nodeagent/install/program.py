"""This installation of nodeagent, and whether a host's services can be run from it."""

import os
import stat
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodeagent.errors import RefusedError

_HINT = "install it as root, with umask 022, in a venv under /opt whose Python is outside any home (docs/install.md)"


def command() -> list[str]:
    """Names this very venv and no link to it, so that pointing the link at a new release changes nothing that runs."""
    python = Path(sys.executable)
    return [str(python.parent.resolve() / python.name), "-P", "-m", "nodeagent"]


def parts() -> set[Path]:
    """The files and folders from which a daemon, or a job's supervisor, loads code."""
    libraries = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))
    venv = [Path(sys.prefix, name) for name in ("pyvenv.cfg", "bin")] if sys.prefix != sys.base_prefix else []
    return {path.resolve() for path in (Path(sys.executable), Path(__file__).parents[1], *libraries, *venv)}


def check(paths: Iterable[Path], hidden: Iterable[str] = ()) -> None:
    """Refuses code that only root can read, that others can change, or that is in a folder `hidden` from a service."""
    for top in sorted(filter(Path.exists, paths)):
        for folder in reversed(top.parents):
            _check(folder, stat.S_IXOTH)
        for path in _tree(top):
            needed = stat.S_IROTH | stat.S_IXOTH if path.is_dir() else stat.S_IROTH
            _check(path, 0 if "__pycache__" in path.parts else needed)  # Python does without bytecode.
        if folder_name := next(filter(top.is_relative_to, hidden), None):
            raise RefusedError(f"nodeagent runs from {top}, and its service cannot see {folder_name}", _HINT)


def _check(path: Path, needed: int) -> None:
    found = path.stat()
    if found.st_mode & needed != needed:
        raise RefusedError(f"other accounts cannot run this installation of nodeagent: {path} is closed to them", _HINT)
    shared = found.st_mode & stat.S_IWOTH or (found.st_mode & stat.S_IWGRP and found.st_gid != 0)
    sticky = stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_ISVTX and needed == stat.S_IXOTH
    if found.st_uid != 0 or (shared and not sticky):
        raise RefusedError(f"root must not run this installation of nodeagent: others can change {path}", _HINT)


def _tree(top: Path) -> Iterator[Path]:
    yield top
    for folder, folders, files in os.walk(top):
        paths = (Path(folder, name) for name in (*folders, *files) if name != ".lock")  # uv's, which is empty.
        yield from filter(Path.exists, paths)
