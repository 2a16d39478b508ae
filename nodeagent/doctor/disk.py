"""Room in the folders for state and caches."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding
from nodeagent.model.units import format_size

_MAKE_ROOM = "nodeagent venv prune, remove old outputs, or move `cache_dir` under [agent] to a larger disk"


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    for folder in map(Path, subject.folders):
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        free, inodes = shutil.disk_usage(existing).free, os.statvfs(existing)
        room = f"{format_size(free)} free under {folder}"
        if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
            yield check.failure(f"{folder} cannot be written to", f"check the owner, mode and mount of {existing}")
        elif free < subject.min_free_disk:
            yield check.failure(f"{room}, and new work needs {format_size(subject.min_free_disk)}", _MAKE_ROOM)
        elif inodes.f_files and not inodes.f_favail:  # some file systems count none
            yield check.failure(f"{room}, but no inodes", _MAKE_ROOM)
        else:
            yield check.ok(room)
