"""The archives that Ray's client uploads before it submits, under the names it gives. Nothing here looks inside one."""

import asyncio
import os
import re
import tempfile
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path

from nodeagent.errors import RefusedError
from nodeagent.model.units import format_size

_REUSED_FOR = 600  # Seconds.
_KEPT_FOR = 86_400  # A job has its own snapshot, and needs its packages only while it is being submitted.


class Packages:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for interrupted in folder.glob(".upload-*"):
            interrupted.unlink()

    def require(self, name: str) -> None:
        if not self._path(name).exists():
            raise RefusedError(f"the package {name} has not been uploaded", hint="submit from the local folder again")

    def reusable(self, name: str) -> bool:
        """Whether the client may skip an upload.

        Its names do not identify content: a rebuilt wheel keeps its name, and a folder's hash leaves out the folder's
        own name and the run bits. So a wheel is never reused, and a zip only briefly.
        """
        try:
            return name.endswith(".zip") and _age(self._path(name)) < _REUSED_FOR
        except FileNotFoundError:
            return False

    async def receive(self, name: str, chunks: AsyncIterable[bytes]) -> None:
        """Stores a package durably, whole or not at all."""
        path = self._path(name)
        try:
            descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix=".upload-")
            try:
                with open(descriptor, "wb") as file:
                    async for chunk in chunks:
                        if file.tell() + len(chunk) > self._max_bytes:
                            over = f"the package {name} is over the fleet's limit of {format_size(self._max_bytes)}"
                            raise RefusedError(over, hint="list what the job does not need under excludes")
                        file.write(chunk)
                    file.flush()
                    await asyncio.to_thread(os.fsync, descriptor)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
            await asyncio.to_thread(self._sweep_and_sync)
        except OSError as error:
            raise RefusedError(f"the coordinator cannot store the package {name}: {error.strerror}") from None

    def _path(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.+!-]{0,250}", name, re.ASCII):
            raise RefusedError(f"{name!r:.260} cannot name a package")
        return self.folder / name

    def _sweep_and_sync(self) -> None:
        for path in self.folder.parent.glob("*/*"):  # Everyone's, or those of a user who has left would stay.
            with suppress(FileNotFoundError):  # Other uploads finish, and sweep, meanwhile.
                if _age(path) > _KEPT_FOR:
                    path.unlink()
        folder = os.open(self.folder, os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Shelves:
    """Each user's packages apart: their names are the client's choice, so one user could plant code for another."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._shelves: dict[str, Packages] = {}

    def of(self, user: str) -> Packages:
        if user not in self._shelves:
            self._shelves[user] = Packages(self._folder / user, self._max_bytes)
        return self._shelves[user]


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
