"""Answers the coordinator's queries through reader processes, each under the account whose files it reads."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path

from nodeagent.agent import accounts, frames, pipes, vetting
from nodeagent.agent.accounts import Account
from nodeagent.agent.assignment import NodeSettings
from nodeagent.agent.children import Child, Children
from nodeagent.agent.reader import Errand
from nodeagent.agent.tenants import Tenants
from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.model.node import FilesQuery, LogsQuery, Piece

_Reader = tuple[Account | None, NodeSettings]  # Who it runs as, and the node as it sees it.

_OWNER_INTERVAL = 0.05
_CACHE_PATIENCE = 600.0  # A user can stop their own reader, and those of others wait behind it.


async def answer(children: Children, errand: Errand, ended: Callable[[], Awaitable[object]]) -> AsyncGenerator[Piece]:
    """`ended` returns once there is nothing more to follow."""
    node, about_attempt = errand.node, errand.query.logs or errand.query.files
    readers: list[_Reader] = [(None, node)]
    if os.geteuid() == 0 and Tenants(node).in_use:  # Looking an account up can block.
        if errand.query.logs and errand.query.logs.follow and node.run_as:
            await _until_owned(node, errand.query.logs, ended)
        try:
            if about_attempt:
                readers = await asyncio.to_thread(_readers_of_attempt, node, about_attempt)
            else:
                readers = await asyncio.to_thread(_readers_of_caches, node, errand.query.user)
        except OSError as error:
            yield Piece(error=f"the files' account cannot be found: {error}")
            return
    last = Piece(error="the job has no files here", absent=True) if errand.query.files and not readers else Piece()
    for account, view in readers:
        patience = _CACHE_PATIENCE if account and not about_attempt else None
        async with aclosing(_ask(children, account, replace(errand, node=view), ended, patience)) as pieces:
            async for piece in pieces:
                if piece.error is None:
                    yield piece
                else:  # One account's trouble keeps no other from being listed or swept.
                    last = piece
    yield last


async def _until_owned(node: NodeSettings, query: LogsQuery, ended: Callable[[], Awaitable[object]]) -> None:
    """A follower may come while the code is still being fetched, before the attempt has an account."""
    tenants, over = Tenants(node), asyncio.ensure_future(ended())
    try:
        while not (over.done() or tenants.owner(query.attempt_id) or node.workspace(query.attempt_id).root.exists()):
            await asyncio.wait([over], timeout=_OWNER_INTERVAL)
    finally:
        over.cancel()


def _readers_of_attempt(node: NodeSettings, query: LogsQuery | FilesQuery) -> list[_Reader]:
    tenants = Tenants(node)
    if name := tenants.owner(query.attempt_id):
        return [_as_tenant(tenants, name)]
    if node.run_as is None or node.workspace(query.attempt_id).root.exists():  # From before `run_as` was set.
        return [(None, node)]
    # Only its outputs are left. A job can choose their path, so root reads none but those in its own folder.
    outputs = query.output_dir if isinstance(query, FilesQuery) else None
    return [(None, node)] if outputs and Path(outputs).parent == node.files / "outputs" else []


def _readers_of_caches(node: NodeSettings, user: str | None) -> list[_Reader]:
    tenants = Tenants(node)
    if user is None:
        has_own = node.venv_cache.exists() or (node.files / "work").exists()  # From a time without `run_as`.
        own: list[_Reader] = [(None, node)] if has_own else []
        return own + [_as_tenant(tenants, name) for name in tenants.names()]
    if node.run_as is None:
        return [(None, node)]
    with suppress(RefusedError):
        if (name := accounts.account_for(node.run_as, user).name) in tenants.names():
            return [_as_tenant(tenants, name)]
    return []


def _as_tenant(tenants: Tenants, name: str) -> _Reader:
    account = tenants.account(name)
    return account, tenants.view(name, account)


async def _ask(
    children: Children,
    account: Account | None,
    errand: Errand,
    ended: Callable[[], Awaitable[object]],
    patience: float | None,
) -> AsyncGenerator[Piece]:
    """One reader's answer, without the empty piece that ends it."""
    errand_fd, stdin = await pipes.to_child()
    answer_fd, stdout, transport = await pipes.from_child()
    with suppress(OSError):  # The answer's pipe then ends at once.
        children.start(Child("reader", account), [errand_fd, answer_fd])
    os.close(errand_fd)
    os.close(answer_fd)
    stdin.write(codec.dumps(replace(errand, node=replace(errand.node, env={}, build_settings={}))).encode() + b"\n")
    closer = asyncio.ensure_future(ended())
    closer.add_done_callback(lambda _: stdin.close())
    try:
        while (piece := await next_piece(stdout, patience)) != Piece():
            yield piece
            if piece.error is not None:
                return
    except asyncio.IncompleteReadError:
        yield Piece(error="the agent's reader died")
    except (ValueError, TimeoutError):
        yield Piece(error=f"the reader of {errand.node.files} gave no answer that can be used")
    finally:
        closer.cancel()  # With both of its pipes closed, the reader exits.
        transport.close()


async def next_piece(stdout: asyncio.StreamReader, patience: float | None) -> Piece:
    async with asyncio.timeout(patience):
        header, size = frames.LENGTHS.unpack(await stdout.readexactly(frames.LENGTHS.size))
        if header + size > vetting.MAX_BYTES:
            raise ValueError("the piece is too large")
        return replace(vetting.parse(Piece, await stdout.readexactly(header)), data=await stdout.readexactly(size))
