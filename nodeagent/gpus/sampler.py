"""Samples a host's GPUs from a child process, so that a driver that hangs or crashes cannot take the agent with it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path

from nodeagent.gpus.channel import Child
from nodeagent.gpus.injected import InjectedFaults
from nodeagent.gpus.simulated import Simulation
from nodeagent.model.gpu import GpuSample, Xid

# A process inside a stalled driver outlives SIGKILL. While this many do, no other is sent in after them.
MAX_STUCK_CHILDREN = 3
_CLOSE_SECONDS = 1.0
_STORM_SECONDS = 1.0  # The least time between two samples that Xids bring forward.

_CLOSED = GpuSample(error="the GPU sampler has been closed")
_STUCK = GpuSample(
    error=f"{MAX_STUCK_CHILDREN} GPU samplers are stuck in the NVIDIA driver and cannot be killed; drain, then reboot"
)


class Sampler:
    """Reads the real GPUs or, given a simulation, those of the simulated node that `seed` stands for.

    From the first sample on, `on_xid` is called on the event loop with each Xid. `faults` is the folder that
    `faults.inject` writes to, and `node` is the node's name; real GPUs ignore both.
    """

    def __init__(
        self,
        simulation: Simulation | None,
        seed: str,
        *,
        node: str = "",
        interval: float = 5.0,
        deadline: float = 10.0,
        faults: Path | None = None,
        on_xid: Callable[[Xid], None] = lambda xid: None,
    ) -> None:
        self._arguments = [] if simulation is None else [str(simulation), seed, node]
        self._interval = interval
        self._deadline = deadline
        self._on_xid = on_xid
        self._timed_out = GpuSample(
            error=f"the GPUs did not answer within {deadline:g} s; check nvidia-smi and the kernel log"
        )
        self._closed = False

        self._child: Child | None = None
        # One that hangs in a sample but still hears Xids, which its successors may never get far enough to do.
        self._lookout: Child | None = None
        self._killed: list[Child] = []  # Those not yet seen to exit.

        self._current: asyncio.Task[GpuSample] | None = None
        self._next: asyncio.Task[GpuSample] | None = None  # It has not begun, so new callers may share it.
        self._due = asyncio.Event()  # Ends the stream's wait for its interval.
        self._hurried_at = -_STORM_SECONDS  # When an Xid last did that, or is about to, on the loop's clock.

        self._injected = None
        if simulation is not None and faults is not None:
            self._injected = InjectedFaults(faults, simulation, seed, self._pass_on, self._due.set)

    async def sample(self) -> GpuSample:
        """A sample that began after this call, and after every earlier Xid was passed on. A failure is its `error`.

        It waits for the sample under way, if there is one, and fails with it if that runs into the deadline.
        """
        if self._closed:
            return _CLOSED
        if self._next is None:
            self._next = asyncio.create_task(self._take_turn())
        sampling = self._next
        await asyncio.wait([sampling])  # Awaiting the task itself would let one cancelled caller cancel it for all.
        return _CLOSED if sampling.cancelled() else sampling.result()

    async def samples(self) -> AsyncIterator[GpuSample]:
        """One sample at once, then another after each interval or sign of trouble, until the sampler is closed."""
        while True:
            self._due.clear()
            if (sample := await self.sample()) is _CLOSED:
                return
            yield sample
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._due.wait()

    async def close(self) -> None:
        self._closed = True
        self._due.set()
        if self._injected is not None:
            self._injected.close()
        if tasks := [task for task in (self._current, self._next) if task is not None]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self._kill_child()
        self._kill_lookout()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                for child in self._killed:
                    await child.process.wait()

    async def _take_turn(self) -> GpuSample:
        if (earlier := self._current) is not None:
            await asyncio.wait([earlier])
        self._current, self._next = self._next, None
        try:
            if earlier is not None and earlier.result() is self._timed_out:
                return self._timed_out  # Or its callers would wait for nearly two deadlines.
            return await self._take_sample()
        finally:
            self._current = None

    async def _take_sample(self) -> GpuSample:
        try:
            async with asyncio.timeout(self._deadline):
                return await (self._ask_child() if self._injected is None else self._injected.sample(self._ask_child))
        except TimeoutError:
            self._give_up_on_child()
            return self._timed_out
        except (OSError, ValueError) as error:
            self._kill_child()
            return GpuSample(error=f"the GPU sampler could not run ({error}); it is tried again at the next sample")

    async def _ask_child(self) -> GpuSample:
        if self._child is not None and self._child.ended:
            self._kill_child()
        if self._child is None:
            self._killed = [child for child in self._killed if child.process.returncode is None]
            if len(self._killed) >= MAX_STUCK_CHILDREN:
                return _STUCK
            self._child = await Child.start(self._arguments, self._hear, self._sample_soon)
        sample = await self._child.ask()
        self._kill_lookout()
        if sample.error is not None:
            # Even a child that answered is replaced: it can never unload a library that no longer fits the driver.
            self._kill_child()
        return sample

    def _give_up_on_child(self) -> None:
        if self._child is None or not self._child.is_sampling:
            return
        if self._child.has_answered:
            self._lookout, self._child = self._child, None
        else:
            self._kill_child()

    def _kill_child(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._killed.append(self._child)
            self._child = None

    def _kill_lookout(self) -> None:
        if self._lookout is not None:
            self._lookout.kill()
            self._killed.append(self._lookout)
            self._lookout = None

    def _hear(self, child: Child, xid: Xid) -> None:
        # While two children live, both may hear the same Xid.
        if self._lookout is None or self._lookout.ended or child is self._lookout:
            self._pass_on(xid)

    def _pass_on(self, xid: Xid) -> None:
        self._sample_soon()
        self._on_xid(xid)

    def _sample_soon(self) -> None:
        loop = asyncio.get_running_loop()
        if self._hurried_at <= loop.time():
            self._hurried_at = max(loop.time(), self._hurried_at + _STORM_SECONDS)
            loop.call_at(self._hurried_at, self._due.set)
