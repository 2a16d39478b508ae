"""Has a child process turn a submission into a spec and a snapshot, as the coordinator never opens a job's files."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from nodeagent.coordinator import submission
from nodeagent.coordinator.access import caller
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.ray_jobs.order import DEADLINE, Answer, Order, Wanted
from nodeagent.coordinator.ray_jobs.packages import Packages
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model import codec
from nodeagent.model.spec import MAX_TEXT_BYTES, JobSpec
from nodeagent.wire.channel import CHUNK_BYTES

_CHILD = "nodeagent.intake"  # By name: it is built on the client, which the coordinator must not import.
_AT_ONCE = 2
_MAX_ANSWER_BYTES = 16 * MAX_TEXT_BYTES  # JSON spends up to 12 bytes on a character.
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")  # For Python to find us.


class Intake:
    def __init__(self, fleet: Fleet, defaults: Mapping[str, Any], scratch: Path) -> None:
        self._fleet, self._defaults, self._scratch = fleet, defaults, scratch
        self._turns = asyncio.Semaphore(_AT_ONCE)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700, parents=True, exist_ok=True)

    @cached_property
    def ray_version(self) -> str:
        """Of the Ray that was installed with nodeagent. Clients do not say which they have."""
        from importlib.metadata import version

        return version("ray")

    async def prepare(self, wanted: Wanted, packages: Packages) -> tuple[JobSpec, Mapping[str, str]]:
        """The job and its secrets, once its snapshot is stored."""
        for name in filter(None, (wanted.working_dir, *wanted.py_modules)):
            packages.require(name)
        try:
            async with self._turns, asyncio.timeout(DEADLINE), self._child(wanted, packages) as child:
                assert child.stdout is not None
                if not (line := await child.stdout.readline()).endswith(b"\n"):
                    raise _died(await child.wait())
                answer = codec.loads(Answer, line)
                if answer.spec is None:
                    raise RefusedError(answer.refusal, answer.hint)
                # Or a refused job would leave a snapshot behind.
                submission.draft(self._fleet, caller().name, answer.spec, answer.secrets)
                await self._fleet.snapshots.receive(_snapshot(child))
                return answer.spec, answer.secrets
        except TimeoutError:
            raise RefusedError(f"the code was not unpacked within {DEADLINE} s", "a smaller working_dir") from None
        except OSError as error:
            raise NodeagentError(f"the coordinator cannot unpack the code: {error.strerror or error}") from None

    @asynccontextmanager
    async def _child(self, wanted: Wanted, packages: Packages) -> AsyncIterator[asyncio.subprocess.Process]:
        scratch = tempfile.mkdtemp(dir=self._scratch)
        limit, folder = self._fleet.snapshots.max_bytes, str(packages.folder)
        child = None
        try:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-X", "utf8", "-m", _CHILD),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                limit=_MAX_ANSWER_BYTES,
            )
            assert child.stdin is not None
            child.stdin.write(
                codec.dumps(Order(wanted, self._defaults, self.ray_version, limit, folder, scratch)).encode()
            )
            child.stdin.close()
            yield child
        finally:
            if child is not None and child.returncode is None:
                with suppress(ProcessLookupError):
                    child.kill()
                await child.communicate()  # A plain wait would never return while its output lies unread.
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)  # Empty, unless the child was killed.


async def _snapshot(child: asyncio.subprocess.Process) -> AsyncIterator[bytes]:
    assert child.stdout is not None
    while chunk := await child.stdout.read(CHUNK_BYTES):
        yield chunk
    if code := await child.wait():  # Raised here, so that half a snapshot is not stored.
        raise _died(code)


def _died(code: int) -> NodeagentError:
    return NodeagentError(f"the process that unpacks the code ended with code {code}", "see the coordinator's log")
