"""Walks, flushes, locks and removes folders. Nothing here follows a link or enters another filesystem."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

_DISCARDED = ".discarded-"
_FEW_FILES = 200


def walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """`top` and all below it, each folder before it is listed. What vanishes or cannot be read is left out."""
    pending, device = [str(top)], None
    while pending:
        with suppress(OSError):
            status = os.lstat(path := pending.pop())
            device = status.st_dev if device is None else device
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and status.st_dev != device:
                continue
            yield path, status
            if is_folder:
                pending += [f"{path}/{name}" for name in os.listdir(path)]


def subfolders(folder: Path) -> list[Path]:
    """Those that are not discarded; none if there is no such folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        found = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        return sorted(path for path in found if not path.name.startswith(_DISCARDED))
    return []


def remove(top: Path) -> None:
    """As much as can be, read-only folders too."""
    folders = []
    for path, status in walk(top):
        with suppress(OSError):
            if stat.S_ISDIR(status.st_mode):
                folders.append(path)
                if ~status.st_mode & stat.S_IRWXU:
                    os.chmod(path, stat.S_IRWXU)
            else:
                os.unlink(path)
    for path in reversed(folders):
        with suppress(OSError):
            os.rmdir(path)


def discard(folder: Path, into: Path | None = None) -> bool:
    """Takes a folder out of sight in one step, so that no kill leaves half of it. `remove_discarded` frees the space.

    It goes `into` its parent by default. Says whether it went: a folder in a container's image cannot.
    """
    try:
        folder.rename((into or folder.parent) / f"{_DISCARDED}{os.urandom(6).hex()}")
    except OSError:
        return False
    return True


def remove_discarded(parent: Path) -> None:
    for folder in list(parent.glob(f"{_DISCARDED}*")):
        with suppress(OSError):
            sync(parent)  # Or a power cut could bring the name back, and not the files.
        remove(folder)


def flush(top: Path) -> None:
    """Puts a folder's content on the disk."""
    first = list(islice(walk(top), _FEW_FILES + 1))
    if len(first) <= _FEW_FILES:
        for path, status in first:
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                sync(path)
        return
    # Ten times quicker than file by file, though it also waits for what others have written to this filesystem.
    import ctypes

    with _opened(top) as descriptor:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(top))


def sync(path: Path | str) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Waits for the lock on a file or folder."""
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, mode)
        yield


@contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Says whether it got the lock. Nobody holds that of a missing file."""
    if not path.exists():
        yield True
        return
    with _opened(path) as descriptor:
        yield try_lock(descriptor)


def is_locked(path: Path) -> bool:
    with locked_if_free(path) as free:
        return not free


def try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def _opened(path: Path | str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
