"""Keeps the cache within a size and an age.

Idle venvs, editable layers and job caches go first, least recently used first, until those that stay fit the budget.
uv's caches then get the room that is left: what they hold beyond the venvs' own files is mostly that of evicted ones.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.venvs import disk, unclaimed, uv_cache
from nodeagent.venvs.claims import frozen_claims
from nodeagent.venvs.space import Sizes, Tally, measure, measure_once
from nodeagent.venvs.store import LOCK_FILE, READY_FILE, Store

_BULKY_SHELVES = ("shared", "editables")
# Evicting these would free next to nothing, and change the versions or the Python that the next job gets.
_SMALL_SHELVES = ("resolutions", "checks", "pythons")


@dataclass(frozen=True)
class Limits:
    budget: int
    max_age: float

    def condemn(self, used_at: float, total: int) -> bool:
        return self.budget == 0 or total > self.budget or time.time() - used_at > self.max_age


@dataclass(frozen=True)
class _Item:
    """What is evicted as one: a store's entry, or a job cache. Its folder is named by its key."""

    folder: Path
    stamp: Path  # Its time is that of the last use. An unfinished entry has none.
    lock: Path | None = None  # Held while it is made.
    small: bool = False

    @property
    def used_at(self) -> float:
        with suppress(OSError):
            return self.stamp.stat().st_mtime
        return 0


class Eviction:
    def __init__(self, root: Path, limits: Limits, job_caches: Path | None) -> None:
        self._root, self._limits, self._job_caches = root, limits, job_caches
        self._shelves = [root / name for name in (*_BULKY_SHELVES, *_SMALL_SHELVES)]
        self._tally = Tally()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for any other eviction."""
        self._root.mkdir(parents=True, exist_ok=True)
        (lock := self._root / "eviction.lock").touch()
        with disk.locked(lock):
            yield

    def run(self, uv_caches: Sequence[Path], scratches: Iterable[Path]) -> list[Path]:
        """During its `turn`. Returns the folders of the evicted entries and job caches."""
        evicted = self._evict_items(unclaimed.keys_in_use(self._root, self._job_caches, scratches))
        for parent in filter(None, [*self._shelves, self._job_caches]):
            disk.remove_discarded(parent)  # Until then their links make uv's archives look installed.
        self._trim_uv_caches([*uv_caches, *disk.subfolders(self._root / "uv")])
        self._remove_empty_uv_caches()
        return evicted

    def _evict_items(self, unclaimed_keys: set[str]) -> list[Path]:
        items = list(self._items())
        self._record_uses(items, unclaimed_keys)
        measured = [(item, self._measure(item)) for item in sorted(items, key=lambda item: item.used_at)]
        for _, sizes in measured:
            self._tally.add(sizes)
        evicted = []
        for item, sizes in measured:
            if item.folder.name not in unclaimed_keys and self._is_due(item) and self._evict(item):
                self._tally.drop(sizes)
                evicted.append(item.folder)
        return evicted

    def _items(self) -> Iterator[_Item]:
        for shelf in self._shelves:
            for home in disk.subfolders(shelf):
                yield _Item(home, home / READY_FILE, home / LOCK_FILE, small=shelf.name in _SMALL_SHELVES)
        for folder in disk.subfolders(self._job_caches) if self._job_caches else ():
            yield _Item(folder, stamp=folder)

    def _record_uses(self, items: Sequence[_Item], unclaimed_keys: set[str]) -> None:
        """Or the venv of a job that has run for a month would be a month old as the job ends."""
        with frozen_claims(self._root) as claims:
            uses = {key: claim.used_at for claim in sorted(claims, key=lambda each: each.used_at) for key in claim.keys}
        uses |= dict.fromkeys(unclaimed_keys, time.time())
        for item in items:
            if (used_at := uses.get(item.folder.name, 0)) > item.used_at:
                with suppress(OSError):
                    os.utime(item.stamp, (used_at, used_at))
        for claim in claims:
            if not claim.live:
                claim.file.unlink()

    def _measure(self, item: _Item) -> Sizes:
        store = Store(item.folder.parent)
        if item.lock and (entry := store.find(item.folder.name)):
            store.remove_other_tries(entry.key)
            with suppress(FileNotFoundError):  # A Python's entry is made anew once that is upgraded.
                return measure_once(entry.folder)
        return measure(item.folder)

    def _is_due(self, item: _Item) -> bool:
        return not item.stamp.exists() or self._limits.condemn(item.used_at, 0 if item.small else self._tally.total)

    def _evict(self, item: _Item) -> bool:
        with frozen_claims(self._root) as claims:
            if any(claim.live and item.folder.name in claim.keys for claim in claims):
                return False
            if item.lock and disk.is_locked(item.lock):  # By the builder of a release that made no claims.
                return False
            return self._is_due(item) and disk.discard(item.folder)  # Its build may have finished meanwhile.

    def _trim_uv_caches(self, caches: Sequence[Path]) -> None:
        parts = [part for cache in caches for part in uv_cache.parts(cache)]
        for part in parts:
            self._tally.add(part.sizes)
        chosen: dict[Path, list[uv_cache.Part]] = {cache: [] for cache in caches}
        with_archives = set()
        # Archives first: they come back with a download, and a wheel built from source may have taken an hour.
        for part in sorted(parts, key=lambda part: (not part.is_archive, part.used_at)):
            needed = part.installed or (part.names_archives and part.cache in with_archives)
            if not needed and self._limits.condemn(part.used_at, self._tally.total):
                self._tally.drop(part.sizes)
                chosen[part.cache].append(part)
            elif part.is_archive:
                with_archives.add(part.cache)
        for cache in caches:
            uv_cache.evict(cache, chosen[cache])

    def _remove_empty_uv_caches(self) -> None:
        """Those of a --build-env, which only builds use."""
        with frozen_claims(self._root) as claims:
            for cache in () if any(claim.building for claim in claims) else disk.subfolders(self._root / "uv"):
                if not any(map(disk.subfolders, disk.subfolders(cache))) and not disk.is_locked(cache / ".lock"):
                    disk.discard(cache)
        disk.remove_discarded(self._root / "uv")
