"""The gRPC service for users."""

import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from nodeagent.coordinator import admin, listing, logs, relay, submission, views
from nodeagent.coordinator.access import caller
from nodeagent.coordinator.arrays import JobArray
from nodeagent.coordinator.attendance import Attendance
from nodeagent.coordinator.credential_service import CredentialService
from nodeagent.coordinator.enrolment import Enrolment
from nodeagent.coordinator.events import UpdateRequested
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.insight_service import InsightService
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.keyring import Keyring
from nodeagent.coordinator.node import Node
from nodeagent.coordinator.overview import Overviews
from nodeagent.coordinator.prefetching import prefetch_venvs
from nodeagent.coordinator.visit_service import VisitService
from nodeagent.errors import RefusedError
from nodeagent.model.net import join_address
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import JobState, JobStatus, LogChunk
from nodeagent.model.units import natural_order
from nodeagent.wire.channel import CHUNK_BYTES
from nodeagent.wire.convert import from_bytes, from_wire, optional, to_wire
from nodeagent.wire.server import Context
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2
from nodeagent.wire.v1.coordinator_pb2_grpc import CoordinatorServicer


class CoordinatorService(CredentialService, InsightService, VisitService, CoordinatorServicer):
    def __init__(
        self,
        fleet: Fleet,
        keyring: Keyring,
        enrolment: Enrolment | None,
        overviews: Overviews,
        attendance: Attendance,
        defaults: Mapping[str, Any],
        url: str,
    ) -> None:
        super().__init__(fleet, keyring, enrolment)
        self._overviews, self._attendance, self._defaults = overviews, attendance, defaults
        self._url = url  # Of the HTTP server. Empty in an embedded fleet, which has none.

    async def GetFleet(self, request: pb.GetFleetRequest, context: Context) -> pb.GetFleetResponse:
        return pb.GetFleetResponse(
            defaults_json=json.dumps(self._defaults),
            max_snapshot_bytes=self._fleet.snapshots.max_bytes,
            url=self._url,
            shared_outputs=self._fleet.core.settings.output_root is not None,
            user=caller().name,
            role=pb.ROLE_ADMIN if caller().is_admin else pb.ROLE_MEMBER,
            has_terminals=True,
        )

    async def CheckJob(self, request: pb.CheckJobRequest, context: Context) -> pb.CheckJobResponse:
        job = submission.draft(self._fleet, caller().name, _spec(request.spec), {})
        forecast = to_wire(job_pb2.Forecast, views.forecast(job, self._fleet.core)) if request.forecast else None
        return pb.CheckJobResponse(forecast=forecast)

    async def HasSnapshot(self, request: pb.HasSnapshotRequest, context: Context) -> pb.HasSnapshotResponse:
        return pb.HasSnapshotResponse(present=self._fleet.snapshots.has(request.digest))

    async def UploadSnapshot(
        self, requests: AsyncIterator[pb.UploadSnapshotRequest], context: Context
    ) -> pb.UploadSnapshotResponse:
        self._fleet.require_space()
        return pb.UploadSnapshotResponse(digest=await self._fleet.snapshots.receive(r.data async for r in requests))

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Context) -> job_pb2.JobStatus:
        if not 0 < len(request.request_id) <= 128:
            raise RefusedError("request_id must be 1 to 128 characters")
        spec, secrets = _spec(request.spec), _secrets(request.secrets)
        job = caller().require_own(submission.submit(self._fleet, request.request_id, caller().name, spec, secrets))
        return self._detail(self._fleet.array(job.array_id) if job.array_id else job)

    async def GetJob(self, request: pb.JobRequest, context: Context) -> job_pb2.JobStatus:
        return self._detail(self._fleet.find(request.job, caller().name))

    async def WatchJob(self, request: pb.JobRequest, context: Context) -> AsyncIterator[job_pb2.JobStatus]:
        found, last = self._fleet.find(request.job, caller().name), None
        async for now in self._fleet.watch(found.id) if isinstance(found, Job) else self._fleet.watch_array(found.id):
            if (status := self._detail(now)) != last:
                yield (last := status)

    async def CancelJob(self, request: pb.JobRequest, context: Context) -> job_pb2.JobStatus:
        self._fleet.cancel(name := self._own_id(request.job), caller().name)
        return self._detail(self._fleet.find(name))

    async def UpdateJob(self, request: pb.UpdateJobRequest, context: Context) -> job_pb2.JobStatus:
        name, time_limit = self._own_id(request.job), optional(request, "time_limit")
        change = UpdateRequested(name, time_limit, request.release, optional(request, "priority"))
        admin.update(self._fleet, change, limited=not caller().is_admin)
        return self._detail(self._fleet.find(name))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> AsyncIterator[job_pb2.JobStatus]:
        names = (
            job_pb2.JobState.Name(state) for state in request.states if state in job_pb2.JobState.values() and state
        )
        states = frozenset(JobState[name.removeprefix("JOB_STATE_")] for name in names)
        wanted = listing.Filter(request.all, states, *(optional(request, name) for name in ("user", "name", "array")))
        async for job, status in listing.jobs(self._fleet, wanted, caller().name):
            yield _shown(job, status)

    async def ReadLogs(self, request: pb.ReadLogsRequest, context: Context) -> AsyncIterator[job_pb2.LogChunk]:
        job = self._own(request.job)
        group, rank, number = (optional(request, name) for name in ("group", "rank", "attempt"))
        resume = [from_wire(LogChunk, position) for position in request.resume]
        chunks = logs.read_logs(
            self._fleet, job.id, number=number, group=group, rank=rank, follow=request.follow, resume=resume
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                yield to_wire(job_pb2.LogChunk, chunk)

    async def ReadFiles(self, request: pb.ReadFilesRequest, context: Context) -> AsyncIterator[pb.ReadFilesResponse]:
        path, number = from_bytes(request.path), optional(request, "attempt")
        archives = relay.read_files(self._fleet, self._own(request.job).id, path, request.node or None, number)
        async with aclosing(archives):
            async for node, data in archives:
                yield pb.ReadFilesResponse(node=node, data=data)

    async def ListNodes(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.NodeStatus]:
        for node in self._nodes():
            yield to_wire(pb.NodeStatus, node.status(time.time()))

    async def ListGpus(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.GpuStatus]:
        for gpu in [gpu for node in self._nodes() for gpu in node.gpus()]:
            yield to_wire(pb.GpuStatus, gpu)

    async def DrainNode(self, request: pb.DrainNodeRequest, context: Context) -> pb.NodeStatus:
        gpu, deadline = optional(request, "gpu"), optional(request, "deadline")
        _note_node(request)
        node = admin.drain(self._fleet, request.node, gpu, caller().name, request.reason, deadline)
        return to_wire(pb.NodeStatus, node.status(time.time()))

    async def ResumeNode(self, request: pb.NodeRequest, context: Context) -> pb.NodeStatus:
        _note_node(request)
        node = admin.resume(self._fleet, request.node, optional(request, "gpu"))
        return to_wire(pb.NodeStatus, node.status(time.time()))

    async def ForgetNode(self, request: pb.NodeRequest, context: Context) -> pb.ForgetNodeResponse:
        if request.HasField("gpu"):
            raise RefusedError("only a whole node can be forgotten", hint="nodeagent resume, for a GPU that is missing")
        _note_node(request)
        admin.forget(self._fleet, request.node, caller().name)
        return pb.ForgetNodeResponse()

    async def Backup(self, request: pb.BackupRequest, context: Context) -> AsyncIterator[pb.BackupResponse]:
        with await admin.backup(self._fleet) as file:
            while data := file.read(CHUNK_BYTES):
                yield pb.BackupResponse(data=data)

    async def PruneVenvs(self, request: pb.PruneVenvsRequest, context: Context) -> AsyncIterator[pb.VenvStatus]:
        async with aclosing(relay.list_venvs(self._fleet, _whose_venvs(), request.nodes, prune=True)) as venvs:
            async for venv in venvs:
                yield to_wire(pb.VenvStatus, venv)

    async def ListVenvs(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.VenvStatus]:
        async with aclosing(relay.list_venvs(self._fleet, _whose_venvs())) as venvs:
            async for venv in venvs:
                yield to_wire(pb.VenvStatus, venv)

    async def PrefetchVenvs(
        self, request: pb.PrefetchVenvsRequest, context: Context
    ) -> AsyncIterator[pb.PrefetchStatus]:
        specs = [_spec(spec) for spec in request.specs]
        statuses = prefetch_venvs(self._fleet, specs, _secrets(request.secrets), request.nodes, caller().name)
        async with aclosing(statuses):
            async for status in statuses:
                yield to_wire(pb.PrefetchStatus, status)

    async def DiagnoseNodes(self, request: pb.ListRequest, context: Context) -> AsyncIterator[job_pb2.Finding]:
        async with aclosing(relay.diagnose(self._fleet)) as findings:
            async for finding in findings:
                yield to_wire(job_pb2.Finding, finding)

    async def GetRayCluster(self, request: pb.JobRequest, context: Context) -> pb.GetRayClusterResponse:
        job = self._own(request.job)
        if not job.spec.ray:
            raise RefusedError(f"job {job.id} is not a Ray job", hint="nodeagent ray start NAME")
        if head := job.spec.outside_head:
            raise RefusedError(f"{job.spec.name} joined the head at {head}, whose token is not ours to give")
        if job.state is not JobState.RUNNING or job.attempt is None:
            raise RefusedError(
                f"the cluster {job.spec.name} is {job.state}: {views.summary(job, self._fleet.core).reason}"
            )
        host, first = job.attempt.master_address, job.attempt.first
        dashboard = f"http://{join_address(host, first.dashboard_port)}" if first.dashboard_port else None
        address = join_address(host, first.port or 0)
        return pb.GetRayClusterResponse(address=address, dashboard_url=dashboard, token=job.ray_token)

    def _own_id(self, name: str) -> str:
        """A job's or an array's."""
        found = self._fleet.find(name, caller().name)
        caller().require_own(found if isinstance(found, Job) else found.sample)
        caller().notes["job"] = found.id
        return found.id

    def _detail(self, found: Job | JobArray) -> job_pb2.JobStatus:
        if isinstance(found, JobArray):
            return _shown(found.sample, found.status(views.summary(found.sample, self._fleet.core)))
        return _shown(found, views.detail(found, self._fleet.core))

    def _nodes(self) -> list[Node]:
        return sorted(self._fleet.core.members, key=lambda node: natural_order(node.name))


def _shown(job: Job, status: JobStatus) -> job_pb2.JobStatus:
    return to_wire(job_pb2.JobStatus, status if caller().may_enter(job) else views.for_others(status))


def _whose_venvs() -> str | None:
    return None if caller().is_admin else caller().name


def _note_node(request: pb.NodeRequest | pb.DrainNodeRequest) -> None:
    caller().notes["node"] = request.node + (f":{request.gpu}" if request.gpu else "")


def _secrets(sent: Mapping[str, bytes]) -> dict[str, str]:
    return {name: from_bytes(value) for name, value in sent.items()}


def _spec(message: job_pb2.JobSpec) -> JobSpec:
    try:
        return from_wire(JobSpec, message)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"the job's spec is incomplete: {error}") from None
