"""Carries a visit between the coordinator and an attempt's supervisor, which does all the rest."""

import asyncio
from collections.abc import AsyncGenerator

from nodeagent.agent import frames
from nodeagent.agent.answers import next_piece
from nodeagent.agent.supervisors import Supervisors
from nodeagent.model import codec
from nodeagent.model.node import Piece
from nodeagent.model.visit import WINDOW_BYTES, Input, VisitQuery

_OPENING_PATIENCE = 30.0
_MAX_UNREAD_BYTES = 8 * WINDOW_BYTES  # A job can claim to have taken input that it has not.
_ENDED = "the attempt has ended"


class Visit:
    def __init__(self, supervisors: Supervisors, query: VisitQuery) -> None:
        self._supervisors, self._query = supervisors, query
        self._writer: asyncio.StreamWriter | None = None

    def tell(self, message: Input) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frames.pack(message))
            if self._writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
                self._writer.transport.abort()

    async def pieces(self) -> AsyncGenerator[Piece]:
        attempt_id = self._query.attempt_id
        if (connection := await self._supervisors.knock(attempt_id)) is None:
            too_old = "the attempt was started by an earlier release, which lets nobody in; start the job again"
            yield Piece(error=too_old if self._supervisors.predates_visits(attempt_id) else _ENDED)
            return
        reader, self._writer = connection
        self._writer.write(codec.dumps(self._query).encode() + b"\n")
        try:
            yield (piece := await next_piece(reader, _OPENING_PATIENCE))
            while piece != Piece() and piece.error is None:
                yield (piece := await next_piece(reader, None))
        except (TimeoutError, ValueError):
            yield Piece(error="the attempt's supervisor gave no answer that can be used")
        except (asyncio.IncompleteReadError, OSError):
            yield Piece(error=_ENDED)
        finally:
            self._writer.transport.abort()
