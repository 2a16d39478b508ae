"""Who is using what in the cache.

A claim is a file in `claims/`: a thin venv's path, and then keys. It counts while the process that made it holds its
lock, and after that for as long as the thin venv is in use. So nobody has to release one, or to pass a descriptor on.

A key is claimed before it is looked up, under a shared lock on the cache's folder. It is evicted under the exclusive
lock, after a look at the claims. Either the eviction sees the claim, or the claimant finds nothing and builds anew.
"""

import errno
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.venvs import disk, lease


@dataclass(frozen=True)
class Claim:
    file: Path
    keys: frozenset[str]
    building: bool  # Its process is still at work.
    live: bool
    used_at: float


@contextmanager
def claiming(root: Path, thin: Path | None) -> Iterator[Callable[[str], None]]:
    """Gives a function that claims a key: until the block ends, and then for as long as `thin` is in use."""
    with ExitStack() as stack:
        try:
            (root / "claims").mkdir(parents=True, exist_ok=True)
            with disk.locked(root, fcntl.LOCK_SH):
                file = stack.enter_context(open(root / "claims" / os.urandom(8).hex(), "x", buffering=1))
                fcntl.flock(file, fcntl.LOCK_EX)
                print(json.dumps(thin and str(thin)), file=file)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):
                raise
            file = None  # A cache baked into an image may be read-only.

        def claim(key: str) -> None:
            if file:
                with disk.locked(root, fcntl.LOCK_SH):
                    print(key, file=file)

        yield claim


@contextmanager
def frozen_claims(root: Path) -> Iterator[list[Claim]]:
    """All claims. Nothing more is claimed until the block ends, so every job's start waits for it."""
    with disk.locked(root):
        yield [_read(file) for file in root.glob("claims/*")]


def _read(file: Path) -> Claim:
    building = disk.is_locked(file)  # Asked first: by the time that the lock goes, the thin venv is there.
    first, *keys = file.read_text(errors="replace").split("\n")
    thin = None
    with suppress(ValueError):  # Cut short by a kill or a power failure.
        thin = json.loads(first)
    live = building or (isinstance(thin, str) and os.path.isdir(thin) and not lease.is_over(Path(thin)))
    return Claim(file, frozenset(keys), building, live, time.time() if live else file.stat().st_mtime)
