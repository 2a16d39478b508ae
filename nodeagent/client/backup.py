"""Writes a backup so that the file is whole, or else as it was."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from nodeagent.errors import RefusedError


def write_backup(parts: Iterable[bytes], destination: str | os.PathLike[str]) -> Path:
    target = Path(destination)
    if target.is_dir() or os.fspath(destination).endswith("/"):
        target /= time.strftime("fleet-%Y%m%d-%H%M%S.db")
    if not target.parent.is_dir():
        raise RefusedError(f"there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise RefusedError(f"{target} is not a plain file")
    if Path(f"{target}-wal").exists():
        raise RefusedError(f"{target} is a database that is in use, or was not closed", hint="another name")
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:  # It holds jobs' variables.
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    return target
