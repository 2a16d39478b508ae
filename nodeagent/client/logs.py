"""One attempt's logs, each byte once however often the connection breaks."""

from collections.abc import Iterator

from nodeagent.client.connection import Connection
from nodeagent.model.status import LogChunk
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
