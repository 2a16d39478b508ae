"""Sends a job's files as a tar archive. Its top entry is named "top", whatever it is called on the node."""

import os
import tarfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from nodeagent.agent.assignment import Places, Workspace
from nodeagent.errors import NotFoundError
from nodeagent.model import codec
from nodeagent.model.node import FilesQuery

_CHUNK_BYTES = 256 * 1024


def send_files(workspace: Workspace, query: FilesQuery, send: Callable[[bytes], None]) -> None:
    if workspace.places.exists():
        places = codec.loads(Places, workspace.places.read_text())
    elif query.output_dir:  # All but the outputs have been cleared away.
        places = Places(query.output_dir, query.output_dir, query.output_dir)
    else:
        raise NotFoundError("the job never got as far as having files")
    path, outputs = _find(places, query.path), Path(places.output_dir).resolve()
    if query.skip_outputs and path.is_relative_to(outputs):
        return

    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        archive.inodes.clear()  # type: ignore[attr-defined]  # Hard links then go as plain files.
        wanted = member.isfile() or member.isdir() or member.issym()
        return member if wanted and "__pycache__" not in member.name.split("/") else None

    sink = SimpleNamespace(write=send)
    with tarfile.open(fileobj=sink, mode="w|", bufsize=_CHUNK_BYTES) as archive:
        archive.add(path, "top", filter=keep)


def _find(places: Places, typed: str) -> Path:
    roots = [Path(places.code).resolve(), Path(places.output_dir).resolve()]
    candidates = [Path(places.workdir, typed), Path(places.output_dir, typed)] if typed else [Path(places.output_dir)]
    for path in (Path(os.path.realpath(candidate)) for candidate in candidates):
        if path.exists() and any(path.is_relative_to(root) for root in roots):
            return path
    raise NotFoundError(f"there is no {typed or 'such folder'} in the job's copy of the code or in its output folder")
