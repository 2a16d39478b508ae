"""The part of the users' gRPC service that looks at the fleet as a whole."""

from collections.abc import AsyncIterator

from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.overview import Overviews
from nodeagent.coordinator.usage import usage
from nodeagent.wire.convert import to_wire
from nodeagent.wire.server import Context
from nodeagent.wire.v1 import coordinator_pb2 as pb


class InsightService:
    _fleet: Fleet
    _overviews: Overviews
    _encoded: pb.Overview = pb.Overview()  # Once for all who watch.

    async def WatchFleet(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.Overview]:
        await self._overviews.catch_up()  # `top` into a pipe shows the first one only.
        async for overview in self._overviews.watch():
            if self._encoded.time != overview.time:
                self._encoded = to_wire(pb.Overview, overview)
            yield self._encoded

    async def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> AsyncIterator[pb.Usage]:
        for row in await usage(self._fleet, list(request.bounds)):
            yield to_wire(pb.Usage, row)
