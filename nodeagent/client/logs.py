"""A job's logs, an attempt at a time: each byte once however often the connection breaks."""

from collections.abc import Callable, Iterable, Iterator

from nodeagent.client.connection import Connection
from nodeagent.model.status import JobStatus, LogChunk
from nodeagent.wire.convert import from_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb
from nodeagent.wire.v1 import job_pb2


def read_logs(connection: Connection, wanted: pb.ReadLogsRequest) -> Iterator[LogChunk]:
    latest: dict[tuple[str, str | None, int | None], LogChunk] = {}

    def request() -> pb.ReadLogsRequest:
        resumed = pb.ReadLogsRequest()
        resumed.CopyFrom(wanted)
        for chunk in latest.values():
            resumed.attempt = chunk.attempt  # By now, another may be the latest.
            offset = chunk.offset + len(chunk.data)
            resumed.resume.append(job_pb2.LogChunk(node=chunk.node, group=chunk.group, rank=chunk.rank, offset=offset))
        return resumed

    for message in connection.resumed("ReadLogs", request, for_good=wanted.follow):
        chunk = from_wire(LogChunk, message)
        latest[chunk.node, chunk.group, chunk.rank] = chunk
        yield chunk


def await_retry(statuses: Iterable[JobStatus], number: int, progress: Callable[[str], None]) -> bool:
    """Whether an attempt follows the one with this number. It tells why that ended, and what the next waits for."""
    said: set[str] = set()
    for status in statuses:
        retried = len(status.attempts) > number
        news: dict[str, str] = {}
        if retried or status.state == "queued":
            if len(status.attempts) >= number:
                news["ended"] = f"attempt {number} ended: {status.attempts[number - 1].reason}"
            news |= {"begins": f"attempt {number + 1} begins"} if retried else {status.reason_code: status.reason}
        for topic, sentence in news.items():
            if topic not in said:  # And not the sentence, whose numbers change as the queue moves.
                said.add(topic)
                progress(f"job {status.id}: " + sentence.partition("\n")[0])
        if retried:
            return True
    return False
