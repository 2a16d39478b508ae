"""Packs a selection into a tar archive whose bytes depend on nothing but the files' names, contents and run bits."""

import hashlib
import os
import stat
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from nodeagent.client.selection import Selection
from nodeagent.errors import RefusedError

_SETTLED = 2.0  # Seconds: the coarsest tick of a file system's clock.


def fingerprint(selection: Selection) -> object | None:
    """The same for as long as no file changes. None if one changed so lately that another change might not show."""
    try:
        found = {name: _fresh_stat(f"{selection.root}/{name}") for name in selection.files}
    except OSError:
        return None
    if max((each.st_ctime for each in found.values()), default=0) > time.time() - _SETTLED:
        return None
    return [(name, each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items()]


def _fresh_stat(path: str) -> os.stat_result:
    """NFS answers from its cache, unless the file is opened."""
    if not stat.S_ISREG((found := os.lstat(path)).st_mode):
        return found
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def packed(selection: Selection) -> Iterator[tuple[str, IO[bytes]]]:
    """The digest, and the archive. It is written out once, so that later edits cannot make the two disagree."""
    with tempfile.SpooledTemporaryFile(max_size=16 << 20) as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for name in sorted(selection.files):
                try:
                    _add(archive, os.path.join(selection.root, name), tarfile.TarInfo(name))
                except OSError as error:
                    why = error.strerror or "it changed while it was being read"
                    raise RefusedError(f"cannot pack {name}: {why}", hint="list it in .nodeagentignore") from None
        file.seek(0)
        yield hashlib.file_digest(file, "sha256").hexdigest(), file


def _add(archive: tarfile.TarFile, path: str, member: tarfile.TarInfo) -> None:
    found = os.lstat(path)
    member.mode = 0o755 if found.st_mode & 0o100 else 0o644
    if stat.S_ISLNK(found.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        archive.addfile(member)
    elif stat.S_ISDIR(found.st_mode):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
    else:
        member.size = found.st_size
        with open(path, "rb") as file:
            archive.addfile(member, file)
