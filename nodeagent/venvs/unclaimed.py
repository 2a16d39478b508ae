"""Finds what is used by jobs that run across an upgrade from a release that made no claims."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nodeagent.venvs import disk, lease
from nodeagent.venvs.thin import SITES_FILE

_VARIABLE = re.compile(rb"(?:^|\0)(VIRTUAL_ENV|NODEAGENT_SCRATCH_DIR|NODEAGENT_CACHE_DIR)=(/[^\0]*)")


def keys_in_use(root: Path, job_caches: Path | None, scratches: Iterable[Path]) -> set[str]:
    """By the thin venvs in `scratches`, and by running processes: other agents may share this cache."""
    named = set(_named_by_processes())
    folders = {*scratches, *(path for name, path in named if name == "NODEAGENT_SCRATCH_DIR")}
    thins = {path for name, path in named if name == "VIRTUAL_ENV"}.union(*map(disk.subfolders, folders))
    keys = {path.name for name, path in named if name == "NODEAGENT_CACHE_DIR" and path.parent == job_caches}
    for thin in thins:
        with suppress(OSError):
            if not lease.is_over(thin):
                keys.update(_keys_under(thin, root))
    return keys


def _named_by_processes() -> Iterator[tuple[str, Path]]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            for name, value in _VARIABLE.findall(Path("/proc", pid, "environ").read_bytes()):
                yield name.decode(), Path(os.fsdecode(value))


def _keys_under(thin: Path, root: Path) -> Iterator[str]:
    """The shared venv is named in a .pth file. A script may be a link into the editable layer."""
    pattern = re.compile(re.escape(ascii(str(root))[1:-1]) + r"/\w+/(\w+)/")
    for sites in thin.glob(f"lib/*/site-packages/{SITES_FILE}"):
        links = [ascii(os.readlink(script)) for script in thin.glob("bin/*") if script.is_symlink()]
        yield from pattern.findall("\n".join([sites.read_text(errors="replace"), *links]))
