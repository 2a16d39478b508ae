"""Evicts from a uv cache.

    .lock                  every uv holds it, shared, while it runs; `uv cache clean` takes it exclusively, as we do
    archive-v0/ID/         an unpacked wheel, whose files venvs hard-link
    wheels-v8/SOURCE/...   small files and links that name an archive by its ID
    BUCKET/NAME/           the rest, each of which uv can do without: sdists and their wheels, git clones, index pages

`uv cache prune` never removes a download. `uv cache clean` removes all versions of a package, so the next venv would
hold a second copy of the torch that the others share; and killed halfway, it leaves half a wheel for uv to install.
"""

import os
import stat
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.venvs import disk
from nodeagent.venvs.space import Sizes, identity, sizes_of


@dataclass(frozen=True)
class Part:
    cache: Path
    folder: Path
    sizes: Sizes
    used_at: float
    installed: bool  # A venv links to its files, so evicting it would free nothing.

    @property
    def is_archive(self) -> bool:
        return self.folder.parent.name.startswith("archive-")

    @property
    def names_archives(self) -> bool:
        return self.folder.parent.name.startswith("wheels-")


def parts(cache: Path) -> list[Part]:
    folders = []
    for bucket in disk.subfolders(cache):
        folders += [bucket] if bucket.name.startswith(".tmp") else disk.subfolders(bucket)
    found = {folder: [status for _, status in disk.walk(folder)] for folder in folders}
    files = {folder: [each for each in found[folder] if not stat.S_ISDIR(each.st_mode)] for folder in folders}
    links_here = Counter(identity(file.st_dev, file.st_ino) for each in files.values() for file in each)
    return [
        Part(
            cache,
            folder,
            sizes_of(found[folder]),
            # Linking and unlinking a file sets its ctime. A folder's atime is that of our own last look.
            used_at=max((max(file.st_ctime, file.st_atime) for file in files[folder]), default=0),
            installed=any(file.st_nlink > links_here[identity(file.st_dev, file.st_ino)] for file in files[folder]),
        )
        for folder in folders
    ]


def evict(cache: Path, chosen: Sequence[Part]) -> None:
    """Does nothing while a uv is running on the cache."""
    if chosen:
        with disk.locked_if_free(cache / ".lock") as free:
            if free:
                _forget(cache, [os.fsencode(part.folder.name) for part in chosen if part.is_archive])
                for part in chosen:
                    disk.discard(part.folder, into=cache)
    disk.remove_discarded(cache)


def _forget(cache: Path, archives: Sequence[bytes]) -> None:
    """Removes what names these archives. uv fails on a local wheel whose archive is named but missing."""
    for bucket in cache.glob("wheels-*") if archives else ():
        for path, status in disk.walk(bucket):
            if not stat.S_ISDIR(status.st_mode):
                text = os.readlink(os.fsencode(path)) if stat.S_ISLNK(status.st_mode) else Path(path).read_bytes()
                if any(archive in text for archive in archives):
                    os.unlink(path)
