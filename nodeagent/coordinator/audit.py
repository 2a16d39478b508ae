"""The audit log: who did what, one JSON object to a line."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

_FILE_BYTES, _OLD_FILES = 32 << 20, 7
_MAX_TEXT = 300


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._file = RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, delay=True)

    def record(self, **facts: str) -> None:
        """A full disk costs the line, and not the request: the handler reports it to the daemon's own log."""
        entry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds")}
        entry |= {name: text[:_MAX_TEXT] for name, text in facts.items()}
        self._file.emit(logging.makeLogRecord({"msg": json.dumps(entry)}))

    def close(self) -> None:
        self._file.close()
