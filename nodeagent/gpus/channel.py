"""The agent's end of `child.py`."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from nodeagent.model import codec
from nodeagent.model.gpu import GpuSample, Xid


class Child:
    """A sampler's child process. What it says unasked goes to the callbacks, until it is killed."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        channel: socket.socket,
        on_xid: Callable[["Child", Xid], None],
        on_suspicion: Callable[[], None],
    ) -> None:
        self.process = process
        self.has_answered = False
        self.ended = False  # Whether it has been killed, or has closed its end.
        self._channel = channel
        self._on_xid, self._on_suspicion = on_xid, on_suspicion
        self._loop = asyncio.get_running_loop()
        self._unfinished_line = b""
        self._reply: asyncio.Future[bytes | None] | None = None  # Set while it owes a sample.
        self._loop.add_reader(channel, self._receive)

    @classmethod
    async def start(
        cls, arguments: Sequence[str], on_xid: Callable[["Child", Xid], None], on_suspicion: Callable[[], None]
    ) -> Self:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "nodeagent.gpus.child", str(os.getpid()), *arguments),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Or Ctrl-C would kill it under an agent that is still stopping its jobs.
            )
            ours.setblocking(False)
            return cls(process, ours.dup(), on_xid, on_suspicion)

    @property
    def is_sampling(self) -> bool:
        return self._reply is not None

    async def ask(self) -> GpuSample:
        """A child whose answer was given up on must not be asked again."""
        self._reply = self._loop.create_future()
        with suppress(ConnectionError):
            self._channel.send(b"?", socket.MSG_NOSIGNAL)
        if (reply := await self._reply) is not None:
            self._reply, self.has_answered = None, True
            return codec.loads(GpuSample, reply)
        code = await self.process.wait()
        ending = f"died of signal {-code}" if code < 0 else f"exited with code {code}"
        return GpuSample(error=f"the GPU sampler {ending}; if that goes on, check the agent's log and nvidia-smi")

    def kill(self) -> None:
        if not self.ended:
            self._receive()  # Its last Xids.
        with suppress(ProcessLookupError):
            self.process.kill()
        self._hang_up()

    def _receive(self) -> None:
        try:
            chunk = self._channel.recv(2**18)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        if not chunk:
            self._hang_up()
            if not self.is_sampling:
                self._on_suspicion()  # No Xid is heard until a sample starts another child.
            self._settle(None)
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        for line in lines:
            match line.partition(b" "):
                case b"sample", _, text:
                    self._settle(text)
                case b"xid", _, text:
                    self._on_xid(self, codec.loads(Xid, text))
                case _:
                    self._on_suspicion()

    def _settle(self, reply: bytes | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(reply)

    def _hang_up(self) -> None:
        if not self.ended:
            self.ended = True
            self._loop.remove_reader(self._channel)
            self._channel.close()
