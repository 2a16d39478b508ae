"""Code snapshots, each stored once under its SHA-256. The coordinator never looks inside one."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterable, Container, Iterator
from contextlib import suppress
from pathlib import Path

from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.spec import is_digest
from nodeagent.model.units import format_size
from nodeagent.wire.channel import CHUNK_BYTES

_CLAIM_SECONDS = 600  # For which a snapshot that was just uploaded, or asked after, waits for its job.


class Snapshots:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        for interrupted in folder.glob("upload-*"):
            interrupted.unlink()

    def has(self, digest: str) -> bool:
        """Asking counts as a use."""
        if not is_digest(digest) or not (self._folder / digest).exists():
            return False
        with suppress(OSError):
            os.utime(self._folder / digest)
        return True

    def evict(self, budget: int, in_use: Container[str | None]) -> None:
        """The least recently used go first, until the rest are within the budget."""
        found = [(entry.stat(), entry) for entry in os.scandir(self._folder) if is_digest(entry.name)]
        excess = sum(stat.st_size for stat, _ in found) - budget
        for stat, entry in sorted(found, key=lambda each: each[0].st_mtime):
            if excess > 0 and entry.name not in in_use and time.time() - stat.st_mtime > _CLAIM_SECONDS:
                os.unlink(entry)
                excess -= stat.st_size

    async def receive(self, chunks: AsyncIterable[bytes]) -> str:
        """Stores a snapshot, durably, and returns its digest."""
        digest = hashlib.sha256()
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix="upload-") as file:
                async for chunk in chunks:
                    if file.tell() + len(chunk) > self.max_bytes:
                        raise RefusedError(f"the code is over the fleet's limit of {format_size(self.max_bytes)}")
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
                if not self.has(digest.hexdigest()):
                    os.link(file.name, self._folder / digest.hexdigest())
            await asyncio.to_thread(self._sync_folder)
        except OSError as error:
            raise RefusedError(f"the coordinator cannot store the code: {error.strerror}") from None
        return digest.hexdigest()

    def read(self, digest: str, offset: int = 0) -> Iterator[bytes]:
        if not self.has(digest):
            raise NotFoundError(f"the coordinator has no snapshot {digest[:64]}", hint="submit the job again")
        with (self._folder / digest).open("rb") as file:
            file.seek(offset)
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def _sync_folder(self) -> None:
        folder = os.open(self._folder, os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
