"""Everything that a user can do with a fleet."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from nodeagent.client.connection import Connection
from nodeagent.client.draft import Draft
from nodeagent.client.locating import Locate, default_fleet
from nodeagent.client.sender import Sender, secrets_of
from nodeagent.errors import RefusedError, UnavailableError
from nodeagent.model.options import as_flag, read_layer
from nodeagent.model.spec import LastingCluster, Terminal, validate_command
from nodeagent.model.tables import closest
from nodeagent.model.units import natural_order, parse_duration
from nodeagent.wire.convert import from_wire, to_bytes, to_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2

if TYPE_CHECKING:
    import socket
    from subprocess import CompletedProcess

    from nodeagent.client.forwarding import PortForward
    from nodeagent.client.visit import Visit
    from nodeagent.model.overview import Usage
    from nodeagent.model.stacks import StackGroup
    from nodeagent.model.status import (
        Credential,
        Finding,
        GpuStatus,
        JobStatus,
        LogChunk,
        NewToken,
        NodeStatus,
        PrefetchStatus,
        VenvStatus,
    )

StrPath = str | os.PathLike[str]


def _silent(sentence: str) -> None:
    pass


class Client:
    """A connection to the fleet that NODEAGENT_COORDINATOR names, or that you are logged in to, or the local one.

    Wherever a method takes a job, that is an id, a name (for the latest job that has it), or a status. `progress` is
    called with a sentence about whatever takes time.
    """

    def __init__(self, *, progress: Callable[[str], None] = _silent, _locate: Locate | None = None) -> None:
        self._connection = Connection(_locate or default_fleet(), progress)
        self._progress = progress
        self._sender = Sender(self._connection, progress)

    @classmethod
    @contextmanager
    def embedded(cls, simulate: str | None = None, *, progress: Callable[[str], None] = _silent) -> Iterator[Self]:
        """A fleet on this machine that lives for the `with` block. Its jobs run in place, and end with it."""
        from nodeagent.client.embedded import embedded_fleet

        with embedded_fleet(simulate) as locate, cls(progress=progress, _locate=locate) as client:
            client._sender.forced_flags["in_place"] = True
            yield client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self, command: Sequence[str] | str = (), *, file: StrPath | None = None, cwd: StrPath = ".", **flags: Any
    ) -> JobStatus:
        """Queues `command`, or a job file, as if typed in `cwd`. The keywords are the job flags: `nodes=2, time=60`."""
        for flag in flags.keys() & {"after", "after_any"}:
            jobs = flags[flag] if isinstance(flags[flag], list | tuple) else [flags[flag]]
            flags[flag] = [getattr(job, "id", job) for job in jobs if job is not None] or None
        return self._submit(self._sender.draft(command, Path(cwd), flags, file=None if file is None else Path(file)))

    def status(self, job: str | JobStatus) -> JobStatus:
        return self._job_call("GetJob", pb.JobRequest(job=_name(job)))

    def jobs(
        self,
        *,
        all: bool = False,
        user: str | None = None,
        state: Sequence[str] | str = (),
        name: str | None = None,
        array: str | JobStatus | None = None,
    ) -> list[JobStatus]:
        """Those that have not ended or, with `all`, every one; in order of submission. `name` may be a glob pattern.

        Asking for a state that is an end, or for the jobs of one `array`, implies `all`.
        """
        which = {key: _name(text) for key, text in (("user", user), ("name", name), ("array", array)) if text}
        request = pb.ListJobsRequest(all=all, states=_states(state), **which)
        return [_result(job) for job in self._connection.stream("ListJobs", request)]

    def watch(self, job: str | JobStatus, *, timeout: float | None = None) -> Iterator[JobStatus]:
        """The status now and after each change, until the job has ended."""
        request = pb.JobRequest(job=_name(job))
        for message in self._connection.resumed("WatchJob", lambda: request, for_good=True, timeout=timeout):
            request.job = message.id  # By the time we reconnect, the name may mean a later job.
            yield _result(message)

    def wait(self, job: str | JobStatus, *, timeout: float | None = None) -> JobStatus:
        """The job's last status. After `timeout` seconds this raises TimeoutError, and the job runs on."""
        return next(status for status in self.watch(job, timeout=timeout) if status.state.ended)

    def cancel(self, job: str | JobStatus) -> JobStatus:
        """Returns at once; the job then has its grace period."""
        return self._job_call("CancelJob", pb.JobRequest(job=_name(job)))

    def update(
        self,
        job: str | JobStatus,
        *,
        time: float | str | None = None,
        priority: int | str | None = None,
        release: bool = False,
    ) -> JobStatus:
        """Changes a job's priority, or its time limit, counted from its attempt's start; or ends a restore's hold."""
        limit, level = _seconds(time, "--time"), read_layer({"priority": priority}, as_flag).get("priority")
        request = pb.UpdateJobRequest(job=_name(job), time_limit=limit, priority=level, release=release)
        return self._job_call("UpdateJob", request)

    def logs(
        self,
        job: str | JobStatus,
        *,
        group: str | None = None,
        rank: int | None = None,
        follow: bool = False,
        attempt: int | None = None,
    ) -> Iterator[LogChunk]:
        """What the workers wrote in one attempt: by default the latest.

        With `follow`, until that attempt has ended or, if none is named, on through its retries.
        """
        from nodeagent.client.logs import await_retry, read_logs

        status = self.status(job) if isinstance(job, str) else job
        request = pb.ReadLogsRequest(
            job=status.id, group=group and _name(group), rank=rank, follow=follow, attempt=attempt
        )
        if not follow or attempt is not None:
            yield from read_logs(self._connection, request)
            return
        for number in itertools.count(status.attempt or 1):
            request.attempt, incomplete = number, None
            try:
                yield from read_logs(self._connection, request)
            except UnavailableError as error:
                incomplete = error
            if not await_retry(self.watch(status), number, self._progress):
                break
            if incomplete:
                self._progress(f"the logs of attempt {number} are incomplete: {incomplete.message}")
        if incomplete:
            raise incomplete

    def copy(
        self,
        job: str | JobStatus,
        path: str,
        destination: StrPath,
        *,
        node: str | None = None,
        attempt: int | None = None,
    ) -> Path:
        """Fetches a file or a folder, and returns where it is now.

        `path` is relative to the folder that the command started in, or else to the output folder; "" is the whole
        output folder. As with cp(1), a `destination` that is a folder gets it inside.
        """
        from nodeagent.client.copying import receive

        target, name = Path(destination), PurePosixPath(path).name
        if name not in ("", "..") and (target.is_dir() or os.fspath(destination).endswith("/")):
            target /= name
        request = pb.ReadFilesRequest(job=_name(job), path=to_bytes(path), node=node and _name(node), attempt=attempt)
        receive(
            ((part.node, part.data) for part in self._connection.stream("ReadFiles", request)), target, self._progress
        )
        return target

    def exec(
        self,
        job: str | JobStatus,
        command: Sequence[str],
        *,
        group: str | None = None,
        rank: int | None = None,
        input: bytes = b"",
    ) -> CompletedProcess[bytes]:
        """Runs `command` as a worker of a running job was run, and returns its exit code and all that it wrote."""
        from io import BytesIO
        from subprocess import CompletedProcess

        if isinstance(command, str):
            raise RefusedError("the command must be a list of arguments", hint='["bash", "-c", LINE]')
        validate_command(words := [str(word) for word in command])
        with self._visit(job, words, group, rank) as visit:
            visit.feed(BytesIO(input).read)
            outputs = list(visit)
        stdout, stderr = (b"".join(o.data for o in outputs if o.is_stderr == wanted) for wanted in (False, True))
        return CompletedProcess(words, outputs[-1].exit_code, stdout, stderr)

    def open_socket(
        self, job: str | JobStatus, port: int, *, group: str | None = None, rank: int | None = None
    ) -> socket.socket:
        """A connection to a port that a running job listens on, on that worker's node. It outlives this client."""
        from nodeagent.client.visit import Visit

        request = pb.ForwardRequest(job=_name(job), port=_port(port, least=1), **_worker(group, rank))
        return Visit(self._connection, request).as_socket()

    def forward(
        self, job: str | JobStatus, port: int, *, local_port: int = 0, group: str | None = None, rank: int | None = None
    ) -> PortForward:
        """Leads `local_port` of 127.0.0.1, or a free one, to where `open_socket` goes, until the result is closed."""
        from nodeagent.client.forwarding import PortForward

        found, port = self.status(job), _port(port, least=1)
        return PortForward(_port(local_port, least=0), lambda: self.open_socket(found, port, group=group, rank=rank))

    def stacks(self, job: str | JobStatus) -> list[StackGroup]:
        """What each Python of a running job is doing. Those that are alike are grouped, and the odd one comes first."""
        from nodeagent.model.stacks import Stack, group_alike

        found = self._connection.stream("GetStacks", pb.JobRequest(job=_name(job)))
        return group_alike(from_wire(Stack, each) for each in found)

    def nodes(self) -> list[NodeStatus]:
        return [_result(node) for node in self._connection.stream("ListNodes", pb.ListRequest())]

    def gpus(self) -> list[GpuStatus]:
        return [_result(gpu) for gpu in self._connection.stream("ListGpus", pb.ListRequest())]

    def usage(self, *, since: str = "30d", until: str | None = None, by: str | None = None) -> list[Usage]:
        """GPU hours by user, in all or `by` "day", "week" or "month". The times are dates, or durations before now."""
        from nodeagent.client.periods import bounds
        from nodeagent.model.overview import Usage

        request = pb.GetUsageRequest(bounds=bounds(since, until, by))
        return [from_wire(Usage, row) for row in self._connection.stream("GetUsage", request)]

    def drain(self, target: str, *, reason: str | None = None, deadline: float | str | None = None) -> NodeStatus:
        """Keeps new work off "NODE" or "NODE:GPU". The jobs there finish, or are stopped after `deadline`."""
        note, seconds = reason and _name(reason), _seconds(deadline, "--deadline")
        request = pb.DrainNodeRequest(**_target(target), reason=note, deadline=seconds)
        status: NodeStatus = _result(self._connection.call("DrainNode", lambda: request))
        return status

    def resume(self, target: str) -> NodeStatus:
        """Ends the drain of "NODE" or, if it has none, its GPUs' drains and quarantines; or those of "NODE:GPU"."""
        status: NodeStatus = _result(self._connection.call("ResumeNode", lambda: pb.NodeRequest(**_target(target))))
        return status

    def forget(self, node: str) -> None:
        """Declares an unreachable node dead. Its jobs fail, or are retried elsewhere."""
        self._connection.call("ForgetNode", lambda: pb.NodeRequest(**_target(node)))

    def backup(self, destination: StrPath) -> Path:
        """Copies the coordinator's database to a file, or into a folder, and returns where it is."""
        from nodeagent.client.backup import write_backup

        return write_backup((part.data for part in self._connection.stream("Backup", pb.BackupRequest())), destination)

    def diagnose(self) -> list[Finding]:
        """The doctor's checks, of every node."""
        found = self._connection.stream("DiagnoseNodes", pb.ListRequest())
        return sorted(map(_result, found), key=lambda finding: natural_order(finding.node))

    def create_token(self, role: str, *, user: str | None = None, expires: float | str | None = None) -> NewToken:
        """The role is "admin" or "member", for a `user`; or "join" or "monitor"."""
        if role not in ("admin", "member", "join", "monitor"):
            raise RefusedError(f"a token's role is admin, member, join or monitor, not {role!r:.80}")
        lifetime, role_number = _seconds(expires, "--expires"), pb.Role.Value(f"ROLE_{role.upper()}")
        request = pb.CreateTokenRequest(role=role_number, user=_name(user or ""), lifetime=lifetime)
        from nodeagent.model.status import NewToken

        return from_wire(NewToken, self._connection.call("CreateToken", lambda: request))

    def credentials(self) -> list[Credential]:
        return [_result(each) for each in self._connection.stream("ListCredentials", pb.ListRequest())]

    def revoke(
        self, credential: str | None = None, *, user: str | None = None, node: str | None = None
    ) -> list[Credential]:
        """One credential by its id, all of a user's tokens, or a node's certificate. Returns what was revoked."""
        which = {name: _name(text) for name, text in (("id", credential), ("user", user), ("node", node)) if text}
        if len(which) != 1:
            raise RefusedError("name one of an id, a user and a node to revoke")
        found = self._connection.stream("RevokeCredentials", pb.RevokeCredentialsRequest(**which))
        return list(map(_result, found))

    def prune_venvs(self, *, nodes: Sequence[str] = ()) -> list[VenvStatus]:
        """Evicts the venvs that no job is using from `nodes`, or from all that are connected, and returns them."""
        found = self._connection.stream("PruneVenvs", pb.PruneVenvsRequest(nodes=map(_name, nodes)))
        return sorted(map(_result, found), key=lambda venv: natural_order(venv.node))

    def venvs(self) -> list[VenvStatus]:
        """The cached venvs of the nodes that are connected."""
        found = [_result(venv) for venv in self._connection.stream("ListVenvs", pb.ListRequest())]
        return sorted(found, key=lambda venv: natural_order(venv.node))

    def prefetch(
        self,
        command: Sequence[str] = (),
        *,
        extras: Sequence[str] = (),
        nodes: Sequence[str] = (),
        cwd: StrPath = ".",
        **flags: Any,
    ) -> Iterator[PrefetchStatus]:
        """Builds venvs on `nodes`, or on all, for as long as this is iterated. It gives every change of status.

        There is one venv for each of `extras` ("vllm", "vllm,test") or, with none, those that `submit` would use.
        """
        from nodeagent.client.prefetch import drafts

        jobs = drafts(lambda words, given: self._sender.draft(words, Path(cwd), given), command, extras, flags)
        request = pb.PrefetchVenvsRequest(
            specs=map(self._sender.ship, jobs), secrets=secrets_of(jobs[0]), nodes=map(_name, nodes)
        )
        for message in self._connection.resumed("PrefetchVenvs", lambda: request, for_good=False):
            yield _result(message)

    def start_ray(self, name: str, *, address: str | None = None, cwd: StrPath = ".", **flags: Any) -> JobStatus:
        """Queues a Ray cluster that lasts until it is cancelled. With `address`, its nodes join that head instead."""
        flags |= {"name": name, "ray": True}
        job = self._sender.draft((), Path(cwd), flags, LastingCluster(address))
        if job.secrets.get("RAY_AUTH_TOKEN") == self._connection.target.token:  # Left by `nodeagent ray env`.
            raise RefusedError("RAY_AUTH_TOKEN is the fleet's own token", hint="export it with the head's")
        return self._submit(job)

    def ray_env(self, job: str | JobStatus | None = None) -> dict[str, str]:
        """The variables that point Ray's own tools at a running Ray job's cluster or, with no job, at the queue."""
        if job is None:
            address = url = self._connection.call("GetFleet", pb.GetFleetRequest).url
            token = self._connection.target.token
            if not url:
                raise RefusedError("an embedded fleet does not serve Ray's Jobs API", hint="nodeagent local up")
        else:
            cluster = self._connection.call("GetRayCluster", lambda: pb.JobRequest(job=_name(job)))
            address, url, token = cluster.address, cluster.dashboard_url, cluster.token
        # Always all four, so that none is left pointing at the last cluster.
        return {
            "RAY_ADDRESS": address,
            "RAY_API_SERVER_ADDRESS": url,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }

    def _submit(self, job: Draft) -> JobStatus:
        spec = self._sender.ship(job, check=True)
        request = pb.SubmitJobRequest(request_id=os.urandom(16).hex(), spec=spec, secrets=secrets_of(job))
        try:
            return self._job_call("SubmitJob", request)
        except KeyboardInterrupt:
            self.cancel(self._job_call("SubmitJob", request))  # It may have arrived, and nobody would know its id.
            raise

    def _submit_with(self, terminal: Terminal, command: Sequence[str], file: Path | None, **flags: Any) -> JobStatus:
        """A job for a person to attend, so it is never retried."""
        if not self._connection.call("GetFleet", pb.GetFleetRequest).has_terminals:
            raise RefusedError("the coordinator is too old for --tty", hint="upgrade it")
        if again := [name for name in ("retries", "fault_retries", "preemptible") if flags.get(name)]:
            raise RefusedError(f"--tty cannot be combined with {as_flag(again[0])}: the job runs once")
        once = {"retries": 0, "fault_retries": 0, "preemptible": False}
        job = self._sender.draft(command, Path(), flags | once, file=file)
        return self._submit(replace(job, spec=replace(job.spec, terminal=terminal)))

    def _visit(
        self,
        job: str | JobStatus,
        command: Sequence[str],
        group: str | None = None,
        rank: int | None = None,
        terminal: Terminal | None = None,
    ) -> Visit:
        from nodeagent.client.visit import Visit

        screen = to_wire(job_pb2.Terminal, terminal) if terminal else None
        request = pb.ExecRequest(
            job=_name(job), command=map(to_bytes, command), terminal=screen, **_worker(group, rank)
        )
        return Visit(self._connection, request)

    def _job_call(self, method: str, request: object) -> JobStatus:
        status: JobStatus = _result(self._connection.call(method, lambda: request))
        return status


def _name(job: str | JobStatus) -> str:
    return job.encode(errors="replace").decode() if isinstance(job, str) else job.id


def _states(typed: Sequence[str] | str) -> list[job_pb2.JobState.ValueType]:
    return [job_pb2.JobState.Value(f"JOB_STATE_{word.upper()}") for word in read_states(typed)]


def read_states(typed: Sequence[str] | str) -> Sequence[str]:
    from nodeagent.model.status import JobState

    elsewhere = {"pending": "queued", "waiting": "queued", "completed": "succeeded"}  # Spelling would mislead.
    words = ",".join([typed] if isinstance(typed, str) else typed).lower().replace(",", " ").split()
    if wrong := [word for word in words if word not in list(JobState)]:
        meant = elsewhere.get(wrong[0]) or closest(wrong[0], map(str, JobState))
        raise RefusedError(f"{wrong[0]!r:.80} is not a state of a job", hint=meant)
    return words


def _worker(group: str | None, rank: int | None) -> dict[str, Any]:
    if rank is not None and (type(rank) is not int or not 0 <= rank < 2**31):
        raise RefusedError(f"a rank is a whole number from 0, not {rank!r:.80}")
    return {"group": group and _name(group), "rank": rank}


def _port(port: int, least: int) -> int:
    if type(port) is not int or not least <= port <= 65535:
        raise RefusedError(f"a port is a whole number from {least} to 65535, not {port!r:.80}")
    return port


def _target(text: str) -> dict[str, Any]:
    node, colon, gpu = _name(text).partition(":")
    return {"node": node.strip(), "gpu": gpu.strip() if colon else None}


def _seconds(duration: float | str | None, flag: str) -> float | None:
    try:
        return None if duration is None else parse_duration(str(duration))
    except ValueError as error:
        raise RefusedError(f"{flag} must be {error}, not {duration!r:.80}") from None


def _result(message: Any) -> Any:
    """The dataclass of the message's name. Its module loads now, while the job starts, and not before it is sent."""
    from nodeagent.model import status

    return from_wire(getattr(status, message.DESCRIPTOR.name), message)
