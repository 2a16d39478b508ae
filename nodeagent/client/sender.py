"""Gets a job, and its code, to the coordinator."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from nodeagent.client.connection import Connection
from nodeagent.client.draft import Draft, draft
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model.options import as_flag, read_layer
from nodeagent.model.spec import LastingCluster
from nodeagent.model.units import counted, format_size
from nodeagent.wire.channel import CHUNK_BYTES
from nodeagent.wire.convert import to_bytes, to_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2

_PROGRESS_STEP = 64 << 20


class Sender:
    def __init__(self, connection: Connection, progress: Callable[[str], None]) -> None:
        self.forced_flags: dict[str, Any] = {}
        self._connection, self._progress = connection, progress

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

    def check(self, job: Draft) -> None:
        """Refuses a job that the fleet could never hold, before anything is packed."""
        self._connection.call("CheckJob", lambda: pb.CheckJobRequest(spec=to_wire(job_pb2.JobSpec, job.spec)))

    def forecast(self, job: Draft) -> job_pb2.Forecast:
        """As `check`, and says what would become of the job now."""
        request = pb.CheckJobRequest(spec=to_wire(job_pb2.JobSpec, job.spec), forecast=True)
        forecast: job_pb2.Forecast = self._connection.call("CheckJob", lambda: request).forecast
        return forecast

    def ship(self, job: Draft) -> job_pb2.JobSpec:
        """Uploads the code, unless the coordinator has it, and returns the spec that names it."""
        if job.selection is None:
            return to_wire(job_pb2.JobSpec, job.spec)
        from nodeagent.client.snapshot import packed

        with packed(job.selection) as (digest, archive):
            if not self._connection.call("HasSnapshot", lambda: pb.HasSnapshotRequest(digest=digest)).present:
                files = counted(len(job.selection.files), "file")
                self._progress(f"uploading {files}, {format_size(job.selection.size)}")
                if self._connection.call("UploadSnapshot", lambda: self._chunks(archive)).digest != digest:
                    raise NodeagentError("the code was damaged on its way to the coordinator", hint="again")
        return to_wire(job_pb2.JobSpec, replace(job.spec, code=replace(job.spec.code, snapshot=digest, in_place=None)))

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
