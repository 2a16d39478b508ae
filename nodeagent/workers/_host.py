"""The Ray actor that a worker lives in.

Ray learns an actor's signatures by importing its class wherever the handle is, and falls back to keywords only when it
cannot. So every worker is an actor of one of these two classes, which both sides can import. The user's class is
imported inside it, after the rank variables are set.
"""

import inspect
import os
import pickle
import sys
import traceback
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nodeagent.workers._code import Place
from nodeagent.workers._environ import SEE_ALL_GPUS, drop_launcher_variables
from nodeagent.workers._errors import WorkerError
from nodeagent.workers._ports import claim_port
from nodeagent.workers._request import Request, unpack
from nodeagent.workers._worker_class import Method, Wishes, WorkerClass

# `ray.get` of many results returns at the first error only if that error is too small for the object store.
_TRACEBACK_BYTES = 12_000


@dataclass(frozen=True)
class Identity:
    group: str
    rank: int
    node: str

    def __str__(self) -> str:
        return f"{self.group} rank {self.rank} on {self.node}"

    def make_known(self) -> None:
        """For `nodeagent stacks`, which otherwise sees only the process's title."""
        if scratch := os.environ.get("NODEAGENT_SCRATCH_DIR"):
            with suppress(OSError):
                Path(scratch, f"worker-{os.getpid()}").write_text(f"{self.rank} {self.group}", "utf-8", "replace")


@dataclass(frozen=True)
class Surroundings:
    """What must be in place before the worker's module is imported."""

    variables: Mapping[str, str]
    requested: Collection[str]  # The names of the variables that the process was started with, on purpose.
    import_paths: Sequence[Place]


class _Host:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._context = ray.get_runtime_context()
        identity.make_known()

    def __repr__(self) -> str:
        """Ray puts this before each line that the worker prints."""
        return f"{self._identity.group} rank {self._identity.rank}"

    def claim_ports(self, count: int, ports: range, avoid: Collection[int]) -> list[int]:
        try:
            return [claim_port(ports, avoid) for _ in range(count)]
        except Exception as error:
            raise self._failure("finding a port", error) from None

    def load(self, source: str | bytes, surroundings: Surroundings, hook: Mapping[str, Any] | None) -> Wishes | None:
        drop_launcher_variables(os.environ, keep=surroundings.requested)
        if SEE_ALL_GPUS not in surroundings.requested:
            os.environ.pop(SEE_ALL_GPUS, None)
        os.environ.update(surroundings.variables)
        sys.path[:0] = [str(place.on_this_node()) for place in surroundings.import_paths]
        try:
            self._class = WorkerClass(source)
            return None if hook is None else self._class.wishes(hook)
        except (Exception, SystemExit) as error:
            raise self._failure("loading its class", error) from None

    def construct(self, hook_kwargs: bytes, describe: bool, *request: Any) -> dict[str, Method] | None:
        try:
            args, kwargs = unpack(request)
            self._worker = self._class.cls(*args, **{**kwargs, **pickle.loads(hook_kwargs)})
            return self._class.methods(self._worker) if describe else None
        except (Exception, SystemExit) as error:
            raise self._failure("its constructor", error) from None

    def _method(self) -> str:
        """A task is named GROUP.METHOD, which is also how Ray's dashboard and `ps` show it."""
        return str(self._context.get_task_name().rpartition(".")[2])

    def _invoke(self, method: str, request: Request) -> Any:
        args, kwargs = unpack(request)
        return getattr(self._worker, method)(*args, **kwargs)

    def _failure(self, doing: str, error: BaseException) -> WorkerError:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals["__name__"].startswith(f"{__package__}."):
            frames = frames.tb_next
        kind = type(error).__name__
        summary = f"{self._identity} failed in {doing}: {kind}: {str(error).partition(os.linesep)[0][:500]}"
        details = "".join(traceback.format_exception(type(error), error, frames)).rstrip().encode(errors="replace")
        if len(details) > _TRACEBACK_BYTES:
            details = details[: _TRACEBACK_BYTES // 2] + b"\n[...]\n" + details[-_TRACEBACK_BYTES // 2 :]
        message = f"{summary}\n\n{details.decode(errors='replace')}"
        return WorkerError(message, rank=self._identity.rank, node=self._identity.node, error_type=kind)


class Worker(_Host):
    """Runs one call at a time, in order, on the main thread."""

    def call(self, *request: Any) -> Any:
        method = self._method()
        try:
            return self._invoke(method, request)
        except Exception as error:
            raise self._failure(f"{method}()", error) from None

    def stream(self, *request: Any) -> Iterator[Any]:
        method = self._method()
        try:
            yield from self._invoke(method, request)
        except Exception as error:
            raise self._failure(f"{method}()", error) from None


class AsyncWorker(_Host):
    """For a class with an async method: runs calls concurrently, on an event loop."""

    async def call(self, *request: Any) -> Any:
        method = self._method()
        try:
            result = self._invoke(method, request)
            return await result if inspect.iscoroutine(result) else result
        except Exception as error:
            raise self._failure(f"{method}()", error) from None

    async def stream(self, *request: Any) -> AsyncIterator[Any]:
        method = self._method()
        try:
            chunks = self._invoke(method, request)
            if hasattr(chunks, "__aiter__"):
                async for chunk in chunks:
                    yield chunk
            else:
                for chunk in chunks:
                    yield chunk
        except Exception as error:
            raise self._failure(f"{method}()", error) from None


WORKER = ray.remote(Worker)
ASYNC_WORKER = ray.remote(AsyncWorker)
