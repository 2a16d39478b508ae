"""Carries out one errand."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nodeagent.agent import frames
from nodeagent.agent.reader import Errand
from nodeagent.agent.reader.files import send_files
from nodeagent.agent.reader.logs import read_logs
from nodeagent.errors import NodeagentError, NotFoundError
from nodeagent.model import codec
from nodeagent.model.node import Piece
from nodeagent.venvs.cache import VenvCache


def read(answer_fd: int) -> None:
    with suppress(BrokenPipeError), open(answer_fd, "wb") as pipe:

        def send(piece: Piece) -> None:
            pipe.write(frames.pack(piece))
            pipe.flush()

        try:
            _answer(codec.loads(Errand, sys.stdin.buffer.readline()), send, answer_fd)
        except (NodeagentError, OSError) as error:
            send(Piece(error=str(error), absent=isinstance(error, NotFoundError)))
        else:
            send(Piece())


def _answer(errand: Errand, send: Callable[[Piece], None], answer_fd: int) -> None:
    query, node = errand.query, errand.node
    if query.logs:
        for piece in read_logs(node.workspace(query.logs.attempt_id), query.logs, sys.stdin.fileno(), answer_fd):
            send(piece)
    elif query.files:
        send_files(node.workspace(query.files.attempt_id), query.files, lambda data: send(Piece(data)))
    elif query.prune or errand.sweep:
        from nodeagent.agent.sweeper import sweep  # Seldom needed, and the nursery would hold it for good.

        for venv in sweep(node, everything_idle=query.prune):
            send(Piece(venv=venv))
    else:
        for venv in VenvCache(node.venv_cache, Path(node.uv_cache), {}).list():
            send(Piece(venv=venv))
