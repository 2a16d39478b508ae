"""What git knows of a project. Without git, or outside a repository, it knows nothing."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path


@contextmanager
def head(root: Path) -> Iterator[Callable[[], tuple[str | None, bool]]]:
    """Gives what waits for the commit, and for whether tracked files differ from it. Git works on that meanwhile."""
    with _git(root, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no") as output:
        yield lambda: _read_status(output().splitlines())


def tracked(root: Path) -> set[str]:
    """Tracked files, and the folders above them, relative to `root`."""
    paths: set[str] = set()
    with _git(root, "ls-files", "-z", "--recurse-submodules") as output:
        files = output().split("\0")
    for path in files:
        while path and path not in paths:
            paths.add(path)
            path = path.rpartition("/")[0]
    return paths


def top(root: Path) -> Path | None:
    return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)


def _read_status(lines: Sequence[str]) -> tuple[str | None, bool]:
    commits = [line.split()[-1] for line in lines if line.startswith("# branch.oid ") and "(initial)" not in line]
    return (commits[0], any(not line.startswith("#") for line in lines)) if commits else (None, False)


@contextmanager
def _git(root: Path, *arguments: str) -> Iterator[Callable[[], str]]:
    command, process = ["git", "--no-optional-locks", *arguments], None
    if top(root):
        with suppress(OSError):
            process = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def output() -> str:
        text = process.communicate()[0] if process else b""
        return os.fsdecode(text) if process and process.returncode == 0 else ""

    with process or nullcontext():
        yield output
