"""Gets a job, and its code, to the coordinator."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from nodeagent.client.connection import Connection
from nodeagent.client.draft import Draft, draft
from nodeagent.client.selection import Selection
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model.options import as_flag, read_layer
from nodeagent.model.spec import LastingCluster
from nodeagent.model.units import counted, format_size
from nodeagent.wire.channel import CHUNK_BYTES
from nodeagent.wire.convert import to_bytes, to_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2

_PROGRESS_STEP = 64 << 20
_QUICKLY_PACKED = 4 << 20
_SURELY_KEPT = 60.0  # Seconds. A coordinator evicts no snapshot that it was asked for so lately.


class Sender:
    def __init__(self, connection: Connection, progress: Callable[[str], None]) -> None:
        self.forced_flags: dict[str, Any] = {}
        self._connection, self._progress = connection, progress
        self._shipped: tuple[object, str, float] = None, "", 0  # The last fingerprint, its digest, and until when.

    def draft(
        self,
        command: Sequence[str] | str,
        cwd: Path,
        flags: Mapping[str, Any],
        cluster: LastingCluster | None = None,
        file: Path | None = None,
    ) -> Draft:
        layer = read_layer(flags, as_flag) | self.forced_flags
        if isinstance(command, str) and not layer.get("shell"):
            raise RefusedError("the command must be a list of arguments", hint="shell=True for a line of shell")
        words = [command] if isinstance(command, str) else [str(word) for word in command]
        fleet = self._connection.call("GetFleet", pb.GetFleetRequest)
        defaults = read_layer(json.loads(fleet.defaults_json), lambda key: f"{key} in the fleet's defaults")
        job = draft(words, cwd, layer, defaults, cluster, file)
        for warning in job.warnings:
            self._progress(f"warning: {warning}")
        if _loses_checkpoints(job) and not fleet.shared_outputs:
            fate = "preempted" if job.spec.preemptible else "retried"
            self._progress(
                f"warning: this job may be {fate}, but the fleet has no shared `output_root`: on other nodes,"
                " a retry finds none of the checkpoints in its output folder"
            )
        if job.selection:
            job.selection.require_within(fleet.max_snapshot_bytes)
        return job

    def forecast(self, job: Draft) -> job_pb2.Forecast:
        """What would become of the job now. One that the fleet could never hold is refused."""
        request = pb.CheckJobRequest(spec=to_wire(job_pb2.JobSpec, job.spec), forecast=True)
        forecast: job_pb2.Forecast = self._connection.call("CheckJob", lambda: request).forecast
        return forecast

    def ship(self, job: Draft, *, check: bool = False) -> job_pb2.JobSpec:
        """Uploads the code, unless the coordinator has it, and returns the spec that names it.

        With `check`, a job that the fleet could never hold is refused before any long work.
        """
        if job.selection is None:
            return to_wire(job_pb2.JobSpec, job.spec)
        from nodeagent.client.snapshot import fingerprint

        files, (last_files, digest, good_until) = fingerprint(job.selection), self._shipped
        if files is None or files != last_files or time.monotonic() > good_until:
            digest = self._upload(job.selection, partial(self._check, job) if check else lambda: None)
            self._shipped = files, digest, time.monotonic() + _SURELY_KEPT
        code = replace(job.spec.code, snapshot=digest, in_place=None)
        return to_wire(job_pb2.JobSpec, replace(job.spec, code=code))

    def _check(self, job: Draft) -> None:
        self._connection.call("CheckJob", lambda: pb.CheckJobRequest(spec=to_wire(job_pb2.JobSpec, job.spec)))

    def _upload(self, selection: Selection, check: Callable[[], None]) -> str:
        from nodeagent.client.snapshot import packed

        if selection.size > _QUICKLY_PACKED:
            check()
        with packed(selection) as (digest, archive):
            if not self._connection.call("HasSnapshot", lambda: pb.HasSnapshotRequest(digest=digest)).present:
                check()
                self._progress(f"uploading {counted(len(selection.files), 'file')}, {format_size(selection.size)}")
                if self._connection.call("UploadSnapshot", lambda: self._chunks(archive)).digest != digest:
                    raise NodeagentError("the code was damaged on its way to the coordinator", hint="again")
        return digest

    def _chunks(self, archive: IO[bytes]) -> Iterator[pb.UploadSnapshotRequest]:
        size = archive.seek(0, os.SEEK_END)
        for offset in range(0, size, CHUNK_BYTES):
            if offset and offset % _PROGRESS_STEP == 0:
                self._progress(f"uploaded {format_size(offset)} of {format_size(size)}")
            archive.seek(offset)
            yield pb.UploadSnapshotRequest(data=archive.read(CHUNK_BYTES))


def _loses_checkpoints(job: Draft) -> bool:
    in_the_project = job.selection is None and job.spec.output  # Which is at the same path on every node.
    return bool(job.spec.retries or job.spec.fault_retries or job.spec.preemptible) and not in_the_project


def secrets_of(job: Draft) -> dict[str, bytes]:
    return {name: to_bytes(value) for name, value in job.secrets.items()}
