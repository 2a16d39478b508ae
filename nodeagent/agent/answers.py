"""Answers the coordinator's queries through a reader process."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from nodeagent.agent import pipes
from nodeagent.agent.children import Children
from nodeagent.agent.reader import FRAME, Errand
from nodeagent.model import codec
from nodeagent.model.node import Piece


async def answer(children: Children, errand: Errand, ended: Callable[[], Awaitable[object]]) -> AsyncGenerator[Piece]:
    """`ended` returns once there is nothing more to follow."""
    errand_fd, stdin = await pipes.to_child()
    answer_fd, stdout, transport = await pipes.from_child()
    with suppress(OSError):  # The answer's pipe then ends at once.
        children.start("reader", [errand_fd, answer_fd])
    os.close(errand_fd)
    os.close(answer_fd)
    stdin.write(codec.dumps(replace(errand, node=replace(errand.node, env={}, build_settings={}))).encode() + b"\n")
    closer = asyncio.ensure_future(ended())
    closer.add_done_callback(lambda _: stdin.close())
    try:
        while True:
            header, size = FRAME.unpack(await stdout.readexactly(FRAME.size))
            piece = replace(codec.loads(Piece, await stdout.readexactly(header)), data=await stdout.readexactly(size))
            yield piece
            if piece == Piece() or piece.error is not None:
                return
    except asyncio.IncompleteReadError:
        yield Piece(error="the agent's reader died")
    finally:
        closer.cancel()  # With both of its pipes closed, the reader exits.
        transport.close()
