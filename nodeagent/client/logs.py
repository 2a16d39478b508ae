"""A job's logs, an attempt at a time: each byte once however often the connection breaks."""

from collections.abc import Callable, Iterable, Iterator

from nodeagent.client.connection import Connection
from nodeagent.model.status import JobStatus, LogChunk
from nodeagent.wire.convert import from_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2


def read_logs(connection: Connection, wanted: pb.ReadLogsRequest) -> Iterator[LogChunk]:
    latest: dict[tuple[str, int | None], LogChunk] = {}

    def request() -> pb.ReadLogsRequest:
        resumed = pb.ReadLogsRequest()
        resumed.CopyFrom(wanted)
        for chunk in latest.values():
            resumed.attempt = chunk.attempt  # By now, another may be the latest.
            resumed.resume.append(
                job_pb2.LogChunk(node=chunk.node, rank=chunk.rank, offset=chunk.offset + len(chunk.data))
            )
        return resumed

    for message in connection.resumed("ReadLogs", request, for_good=wanted.follow):
        chunk = from_wire(LogChunk, message)
        latest[chunk.node, chunk.rank] = chunk
        yield chunk


def await_retry(statuses: Iterable[JobStatus], number: int, progress: Callable[[str], None]) -> bool:
    """Whether an attempt follows the one with this number. It tells why that ended, and what the next waits for."""
    said: set[str] = set()
    for status in statuses:
        retried = len(status.attempts) > number
        news = []
        if retried or status.state == "queued":
            news += [f"attempt {number} ended: {ended.reason}" for ended in status.attempts[number - 1 : number]]
            news += [f"attempt {number + 1} begins" if retried else status.reason]
        for sentence in (each.partition("\n")[0] for each in news):
            if sentence not in said:
                said.add(sentence)
                progress(f"job {status.id}: {sentence}")
        if retried:
            return True
    return False
