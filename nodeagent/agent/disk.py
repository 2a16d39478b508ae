"""The agent's own use of the disk: its record of the GPUs, and its watch on free space."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from nodeagent.agent.ledger import FORMAT, GpuRecord
from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.model.units import format_size
from nodeagent.statedir import write_atomically

log = logging.getLogger(__name__)


class GpuFile:
    def __init__(self, state_dir: Path, simulation: str | None) -> None:
        """Each simulation has a file of its own, or a smaller one would find GPUs missing."""
        self._path = state_dir / (f"gpus-{simulation}.json" if simulation else "gpus.json")
        self._unsaved: GpuRecord | None = None

    def load(self) -> GpuRecord:
        try:
            record = codec.loads(GpuRecord, self._path.read_bytes())
        except FileNotFoundError:
            return GpuRecord()
        except (ValueError, TypeError):
            raise RefusedError(f"{self._path} is damaged", hint="remove it, which ends every quarantine") from None
        if record.format > FORMAT:
            raise RefusedError(f"{self._path} was written by a later release", hint="upgrade nodeagent")
        return record

    def save(self, record: GpuRecord) -> None:
        try:
            write_atomically(self._path, codec.dumps(record), durable=True)
        except OSError as error:
            if self._unsaved is None:
                log.warning("cannot write %s, and will keep trying: %s", self._path, error)
            self._unsaved = record
        else:
            self._unsaved = None

    def catch_up(self) -> None:
        if self._unsaved is not None:
            self.save(self._unsaved)


def shortage(folders: Iterable[str], least: int) -> str | None:
    """Without the free size, since each change of the text is news to the coordinator."""
    for folder in map(Path, folders):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if shutil.disk_usage(existing).free < least:
            return f"low on disk: less than {format_size(least)} is free under {folder}"
    return None
