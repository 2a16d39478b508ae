"""The end of a job's logs, or the lines that a search finds in them. The nodes read only what is asked for."""

import codecs
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from nodeagent.coordinator import logs
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.relay import attempt_of
from nodeagent.errors import RefusedError

MAX_TAIL = 1 << 20
_MAX_AT_ONCE = 64  # Nodes, each of which starts a reader.
_MAX_SENT = 4 * MAX_TAIL  # A job can write faster than a browser can show. The page then asks for the end again.


@dataclass(frozen=True)
class Wanted:
    attempt: int | None
    group: str | None
    rank: int | None  # None is all, with the nodes' set-up logs.
    tail: int  # Bytes, for all of them together.
    containing: str


async def texts(fleet: Fleet, job: Job, wanted: Wanted) -> AsyncGenerator[dict[str, Any]]:
    attempt = attempt_of(job, wanted.attempt)
    if attempt and wanted.rank is None and len(attempt.nodes) > _MAX_AT_ONCE:
        raise RefusedError(f"job {job.id} has over {_MAX_AT_ONCE} nodes, so its logs are shown a rank at a time")
    share = wanted.tail // max(attempt.world_size if attempt and wanted.rank is None else 1, 1) or 1
    chunks = logs.read_logs(
        fleet,
        job.id,
        number=wanted.attempt,
        group=wanted.group,
        rank=wanted.rank,
        follow=attempt is job.attempt and not job.state.ended and not wanted.containing,
        tail=0 if wanted.containing else share,
        containing=wanted.containing,
    )
    decoders: defaultdict[object, codecs.IncrementalDecoder]
    decoders = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    room = MAX_TAIL if wanted.containing else _MAX_SENT
    async with aclosing(chunks):
        async for chunk in chunks:
            text = decoders[chunk.node, chunk.group, chunk.rank].decode(chunk.data)
            yield {"node": chunk.node, "group": chunk.group, "rank": chunk.rank, "offset": chunk.offset, "text": text}
            if (room := room - len(chunk.data)) <= 0:
                break
    yield {"done": room > 0 or bool(wanted.containing), "cut": room <= 0}
