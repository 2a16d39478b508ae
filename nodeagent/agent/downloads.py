"""Snapshots that were fetched lately. A sweep's jobs, or a job's retries, download theirs once."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from typing import IO
from weakref import WeakValueDictionary

_KEPT_SECONDS, _KEPT_MOST = 60.0, 4


class Downloads:
    """The files have no names, so nothing is left of them however the agent ends."""

    def __init__(self, folder: str, download: Callable[[str, IO[bytes]], Awaitable[None]]) -> None:
        self._folder, self._download = folder, download
        self._kept: dict[str, tuple[IO[bytes], asyncio.TimerHandle]] = {}  # By digest, the least lately used first.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def open(self, digest: str) -> IO[bytes]:
        """The caller's own to read and to close."""
        async with self._turns.setdefault(digest, asyncio.Lock()):
            file = self._take(digest) if digest in self._kept else await self._fetch(digest)
            if len(self._kept) == _KEPT_MOST:
                self._drop(next(iter(self._kept)))
            self._kept[digest] = file, asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, digest)
            return open(f"/proc/self/fd/{file.fileno()}", "rb")

    async def _fetch(self, digest: str) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        try:
            await self._download(digest, file)
        except BaseException:
            file.close()
            raise
        return file

    def _take(self, digest: str) -> IO[bytes]:
        file, expiry = self._kept.pop(digest)
        expiry.cancel()
        return file

    def _drop(self, digest: str) -> None:
        self._take(digest).close()
