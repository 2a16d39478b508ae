"""The connected agents, and the questions that are put to them."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nodeagent.errors import NodeagentError, NotFoundError, UnavailableError
from nodeagent.model.node import Piece, Query
from nodeagent.model.visit import Input


@dataclass
class _Answer:
    """Hands the node's stream straight to the asker, so that a slow asker slows the node and nothing piles up."""

    inputs: asyncio.Queue[Input | None] | None = None  # For a visit. None ends it.
    pieces: asyncio.Future[AsyncIterable[Piece] | None] = field(default_factory=asyncio.Future)
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class Link:
    """One node's control stream."""

    def __init__(self) -> None:
        self.outbox: asyncio.Queue[Query | None] = asyncio.Queue()  # None: the desired state, as it is by then.
        self.desired_queued = False
        self.hung_up = False
        self.answers: dict[str, _Answer] = {}

    def send_desired(self) -> None:
        if not self.desired_queued:
            self.desired_queued = True
            self.outbox.put_nowait(None)


class Links:
    def __init__(self) -> None:
        self.connected: dict[str, Link] = {}
        self._answers: dict[str, _Answer] = {}
        self._arrival = asyncio.Event()

    def attach(self, node: str) -> Link:
        self.hang_up(node)
        link = self.connected[node] = Link()
        self._arrival.set()
        self._arrival = asyncio.Event()
        return link

    def hang_up(self, node: str) -> None:
        if (link := self.connected.pop(node, None)) is None:
            return
        link.hung_up = True
        link.outbox.put_nowait(None)
        for answer in link.answers.values():
            if not answer.pieces.done():
                answer.pieces.set_result(None)

    async def wait_for(self, node: str, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while node not in self.connected:
                    await self._arrival.wait()

    async def ask(
        self, node: str, inputs: asyncio.Queue[Input | None] | None = None, **question: Any
    ) -> AsyncGenerator[Piece]:
        """The node's answer to a query with these fields. It is whole if this ends without an error."""
        offline = UnavailableError(f"{node} is offline", hint="again once `nodeagent nodes` shows it as ready")
        if (link := self.connected.get(node)) is None:
            raise offline
        query, answer = Query(secrets.token_hex(16), **question), _Answer(inputs)
        self._answers[query.id] = link.answers[query.id] = answer
        link.outbox.put_nowait(query)
        try:
            if (pieces := await answer.pieces) is not None:
                async for piece in pieces:
                    if piece.error is not None:
                        raise (NotFoundError if piece.absent else NodeagentError)(f"on {node}, {piece.error}")
                    if piece == Piece():
                        return
                    yield piece
            raise offline
        finally:
            answer.finished.set()
            if inputs is not None:
                while not inputs.empty():
                    inputs.get_nowait()
                inputs.put_nowait(None)
            del self._answers[query.id], link.answers[query.id]

    async def deliver(self, node: str | None, query_id: str, pieces: AsyncIterable[Piece]) -> None:
        """Returns when the asker has read all that it wants."""
        if answer := self._hand_over(node, query_id, pieces):
            await answer.finished.wait()

    async def converse(self, node: str | None, query_id: str, pieces: AsyncIterable[Piece]) -> AsyncGenerator[Input]:
        """Delivers, and gives the asker's input until then."""
        if (answer := self._hand_over(node, query_id, pieces)) and answer.inputs is not None:
            while (message := await answer.inputs.get()) is not None:
                yield message

    def _hand_over(self, node: str | None, query_id: str, pieces: AsyncIterable[Piece]) -> _Answer | None:
        asked = self._answers if node is None else link.answers if (link := self.connected.get(node)) else {}
        if (answer := asked.get(query_id)) and not answer.pieces.done():
            answer.pieces.set_result(pieces)
            return answer
        return None
