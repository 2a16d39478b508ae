"""The disk space that folders take, with a file counted once however many of them link to it."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from nodeagent.venvs import disk

Sizes = dict[int, int]  # Bytes on disk, by `identity`.

_KEPT_FILE = "sizes"


def identity(device: int, inode: int) -> int:
    return device << 64 | inode


def sizes_of(statuses: Iterable[os.stat_result]) -> Sizes:
    return {identity(status.st_dev, status.st_ino): status.st_blocks * 512 for status in statuses}


def measure(folder: Path) -> Sizes:
    return sizes_of(status for _, status in disk.walk(folder))


def measure_once(folder: Path) -> Sizes:
    """For a folder that never changes. A venv has some 100,000 files, so their inodes and sizes are kept in it."""
    kept, top = folder / _KEPT_FILE, folder.stat()
    with suppress(OSError, ValueError, IndexError):
        numbers = array("Q", kept.read_bytes())
        if numbers[0] == top.st_ino:  # A copy of the folder has other inodes.
            pairs = zip(numbers[::2], numbers[1::2], strict=True)
            return {identity(top.st_dev, inode): size for inode, size in pairs} | measure(kept)
    statuses = [status for path, status in disk.walk(folder) if not path.startswith(str(kept))]
    with suppress(OSError):  # The disk may well be full.
        draft = kept.with_suffix(".draft")
        draft.write_bytes(array("Q", chain.from_iterable((each.st_ino, each.st_blocks * 512) for each in statuses)))
        disk.sync(draft)
        draft.replace(kept)
    return sizes_of(statuses) | measure(kept)


class Tally:
    """The total of some folders, as they come and go."""

    def __init__(self) -> None:
        self.total = 0
        self._holders: Counter[int] = Counter()

    def add(self, sizes: Sizes) -> None:
        self.total += sum(size for file, size in sizes.items() if file not in self._holders)
        self._holders.update(sizes.keys())

    def drop(self, sizes: Sizes) -> None:
        for file, size in sizes.items():
            self._holders[file] -= 1
            if not self._holders[file]:
                del self._holders[file]
                self.total -= size
