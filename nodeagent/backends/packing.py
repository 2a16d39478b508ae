"""Packs the code for machines that have no nodeagent."""

import gzip
import io
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from nodeagent.client.selection import Selection
from nodeagent.client.snapshot import packed

_PACKAGE = Path(__file__).parents[1]
_WORKER_LIBRARY = (
    *("__init__.py", "errors.py", "home.py", "model/__init__.py", "model/codec.py", "model/venv.py"),
    *("raynode/*.py", "venvs/*.py", "workers/*.py"),
)
_IMPORTS_US = re.compile(rb"\b(import|from)\s+nodeagent\b|\bimport\s[\w, ]*,\s*nodeagent\b")


def pack(selection: Selection | None, command: str, library_in: str) -> bytes | None:
    parts = [(selection, "")] if selection and selection.files else []
    has_own = selection is not None and "nodeagent/__init__.py" in selection.files
    # Only where it is used: it is many times the size of a small project, and some backends upload slowly.
    if not has_own and any(map(_IMPORTS_US.search, _sources(selection, command))):
        names = [str(path.relative_to(_PACKAGE.parent)) for each in _WORKER_LIBRARY for path in _PACKAGE.glob(each)]
        parts.append((Selection(_PACKAGE.parent, dict.fromkeys(names, 0)), library_in))
    if not parts:
        return None
    result = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=result, mode="wb", compresslevel=6, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for files, folder in parts:
            with packed(files) as (_, file):
                file.seek(0)
                with tarfile.open(fileobj=file) as part:
                    for member in part:
                        content = part.extractfile(member) if member.isfile() else None
                        member.name = f"{folder}/{member.name}" if folder else member.name
                        archive.addfile(member, content)
    return result.getvalue()


def _sources(selection: Selection | None, command: str) -> Iterator[bytes]:
    yield command.encode(errors="replace")
    for path in (selection.root / name for name in selection.files) if selection else ():
        if path.suffix in (".py", ".sh") and path.is_file():
            try:
                yield path.read_bytes()
            except OSError:
                continue  # Packing it will say why.
