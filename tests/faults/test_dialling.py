"""An agent that is told to stop while it dials a coordinator that is away."""

import asyncio
import socket
from itertools import count

from nodeagent.agent.uplink import Uplink
from nodeagent.model.node import Inventory, Observed
from nodeagent.wire.channel import Target

OBSERVED = Observed(Inventory("a", "127.0.0.1", millicpus=1000, memory_bytes=1 << 30))


async def cancel_at_every_step(uplink):
    """Each dial is cancelled one turn of the event loop later than the last, until one has failed by then."""
    for turns in count():
        dial = asyncio.ensure_future(anext(uplink.messages(lambda: OBSERVED, lambda: 1)))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not dial.cancel():
            assert "cannot be reached" in dial.exception().message
            return
        await asyncio.wait([dial])
        assert dial.cancelled(), f"it would dial again, after: {dial.exception()}"


def test_cancelled_dial_ends_as_cancelled_and_not_as_a_reason_to_dial_again():
    async def sweeps(uplink):
        for _ in range(50):
            await cancel_at_every_step(uplink)

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        asyncio.run(sweeps(Uplink(lambda: Target(f"127.0.0.1:{refusing.getsockname()[1]}", ""))))
