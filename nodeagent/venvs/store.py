"""A folder of results that are made once, however many processes ask and whichever of them is killed.

    KEY/lock          held while the result is made
    KEY/3f9a01bc/     one try's files
    KEY/ready.json    written once that is on the disk: the format, the try that finished, and what it says of it
    KEY/failed.json   the latest failure, for those who waited for it

Each try has a folder of its own because uv may outlive a builder that was killed, and go on writing.
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.venvs import disk
from nodeagent.venvs.digests import digest
from nodeagent.venvs.errors import BuildError
from nodeagent.venvs.files import Table

FORMAT = 1
LOCK_FILE = "lock"
READY_FILE = "ready.json"


@dataclass(frozen=True)
class Entry:
    key: str
    folder: Path
    facts: Table
    made: bool = False  # By this call.

    def mark_used(self) -> None:
        with suppress(OSError):  # A cache baked into an image may be read-only.
            os.utime(self.folder.parent / READY_FILE)

    @property
    def last_used_at(self) -> float:
        return (self.folder.parent / READY_FILE).stat().st_mtime


@dataclass(frozen=True)
class Store:
    root: Path

    def __iter__(self) -> Iterator[Entry]:
        return filter(None, (self.find(path.name) for path in disk.subfolders(self.root)))

    def find(self, key: str) -> Entry | None:
        mark = _read(self.root / key / READY_FILE)
        if mark.get("format") != FORMAT or not (folder := self.root / key / mark["folder"]).is_dir():
            return None
        return Entry(key, folder, mark["facts"])

    def once(
        self,
        key: str,
        make: Callable[[Path], Table],
        *,
        on_wait: Callable[[], None],
        means: object,
        usable: Callable[[Entry], bool] = lambda entry: True,
    ) -> Entry:
        """Finds the entry, or has `make` fill a new folder and return its facts.

        A caller who waited for a try that failed gets that failure, if their `means` (credentials, say) are the same.
        """
        if (entry := self.find(key)) and usable(entry):
            return entry
        home = self.root / key
        home.mkdir(parents=True, exist_ok=True)
        earlier = _read(home / "failed.json")
        with open(home / LOCK_FILE, "a") as lock:
            if not disk.try_lock(lock.fileno()):
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (entry := self.find(key)) and usable(entry):
                return entry
            failure = _read(home / "failed.json")
            if failure not in ({}, earlier) and failure["means"] == digest(failure["try"], means):
                raise BuildError(failure["message"], failure["hint"])
            return self._make(key, make, means)

    def remove_other_tries(self, key: str) -> None:
        """Of a finished entry: what the uv of a killed builder went on to write."""
        if len(tries := disk.subfolders(self.root / key)) > 1:
            with disk.locked_if_free(self.root / key / LOCK_FILE) as free:
                if free and (entry := self.find(key)):
                    for folder in set(tries) - {entry.folder}:
                        disk.remove(folder)

    def _make(self, key: str, make: Callable[[Path], Table], means: object) -> Entry:
        home = self.root / key
        (home / READY_FILE).unlink(missing_ok=True)
        for leftover in disk.subfolders(home):
            disk.remove(leftover)
        folder = home / os.urandom(4).hex()
        folder.mkdir()
        try:
            facts = make(folder)
        except BuildError as error:
            disk.remove(folder)
            failure = {"try": folder.name, "means": digest(folder.name, means)}
            _write(home / "failed.json", {**failure, "message": error.message, "hint": error.hint})
            raise
        disk.flush(folder)
        _write(home / READY_FILE, {"format": FORMAT, "folder": folder.name, "facts": facts})
        disk.sync(home)
        (home / "failed.json").unlink(missing_ok=True)
        return Entry(key, folder, facts, made=True)


def _read(path: Path) -> Table:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def _write(path: Path, data: Table) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(data))
    disk.sync(draft)
    draft.replace(path)
