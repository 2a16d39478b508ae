"""What a root agent lets through from children that run as a job's account, and so may say anything.

Everything here raises ValueError for what cannot be used.
"""

import dataclasses
import math
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from nodeagent.agent.assignment import Assignment
from nodeagent.model import codec
from nodeagent.model.attempt import Report

T = TypeVar("T")

MAX_BYTES = 2 << 20  # Of one report, or one piece of an answer.
_MAX_TEXT = 64 << 10  # Of any one text but a resolution.
_MAX_ITEMS = 4096
_WIDE = ("offset", "size_bytes")  # The other integers have 32 bits on the wire.
_NOT_A_SUPERVISORS = ("gpu_fault", "host_rebooted", "node_lost", "node_forgotten", "drained", "state_lost")


@dataclass(frozen=True)
class Remit:
    """What an attempt's supervisor may speak of."""

    account: str
    uid: int
    node: str
    gpus: tuple[int, ...]
    ranks: tuple[int, ...]
    output_dir: str

    @classmethod
    def of(cls, assignment: Assignment, account: str, uid: int) -> "Remit":
        launch = assignment.launch
        ranks = tuple(rank for bundle in launch.bundles for rank in bundle.ranks)
        return cls(account, uid, assignment.node.name, tuple(launch.gpus.values()), ranks, str(assignment.output_dir))

    def vet(self, text: bytes, known: Report) -> Report:
        """`known` is what the agent itself knows of the attempt."""
        report = parse(Report, text)
        if failure := report.failure:
            failure = replace(
                failure,
                node=self.node,
                code="failed" if failure.code in _NOT_A_SUPERVISORS else failure.code,
                rank=failure.rank if failure.rank in self.ranks else None,
                gpus=tuple(index for index in self.gpus if index in failure.gpus),
            )
        workers = {worker.rank: worker for worker in report.workers}
        return replace(
            report,
            attempt_id=known.attempt_id,
            gpu_uuids=known.gpu_uuids,
            job_id=known.job_id,
            user=known.user,
            output_dir=report.output_dir and self.output_dir,
            workers=tuple(workers[rank] for rank in self.ranks if rank in workers),
            endpoints=tuple(each for each in report.endpoints if each.rank in self.ranks),
            failure=failure,
        )

    def read(self, path: Path) -> bytes:
        """A plain file of the account's own: no link to one of root's, and no pipe to wait on."""
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode) or found.st_uid != self.uid:
                raise ValueError(f"{path} is not a file of {self.account}'s")
            with open(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(MAX_BYTES)
        finally:
            os.close(descriptor)


def parse(kind: type[T], text: bytes) -> T:
    """Like `codec.loads`, which takes the types on trust."""
    try:
        value: T = _checked(kind, codec.loads(kind, text), "")
    except (TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"not a {kind.__name__}") from error
    return value


def _checked(kind: Any, value: Any, name: str) -> Any:
    if isinstance(kind, UnionType):
        return None if value is None else _checked(next(k for k in get_args(kind) if k is not NoneType), value, name)
    if get_origin(kind) is tuple:
        return tuple(_checked(get_args(kind)[0], item, name) for item in value[:_MAX_ITEMS])
    if get_origin(kind) is Mapping:
        items = list(value.items())[:_MAX_ITEMS]
        return {_checked(str, key, name): _checked(get_args(kind)[1], item, name) for key, item in items}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        return kind(**{each.name: _checked(each.type, getattr(value, each.name), each.name) for each in fields})
    if kind is bytes:  # JSON has none.
        return b""
    if kind is str and type(value) is str:
        value.encode(errors="surrogateescape")  # Fails here, and not on the way to the coordinator.
        return value if name == "resolution" else value[:_MAX_TEXT]
    if kind is int and type(value) is int and abs(value) < 1 << (63 if name in _WIDE else 31):
        return value
    if kind is float and type(value) in (int, float) and math.isfinite(value) and 0 <= value < 1e11:
        return value
    if (kind is bool or issubclass(kind, Enum)) and type(value) is kind:
        return value
    raise ValueError(f"{name} has a value that it cannot have")
