"""The fleet's latest overview, for a screen that stays up."""

from collections.abc import Callable

from nodeagent.client.connection import Connection
from nodeagent.client.locating import default_fleet
from nodeagent.errors import NodeagentError
from nodeagent.model.overview import Overview
from nodeagent.wire.convert import from_wire
from nodeagent.wire.v1 import coordinator_pb2 as pb


class FleetFeed:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self.notice = ""  # While the coordinator is away, and the overview grows old.
        self.error: NodeagentError | None = None  # What ended `follow`.
        self._tell = progress
        self._connection = Connection(default_fleet(), lambda sentence: self._tell(sentence))
        self.overview = from_wire(Overview, next(self._connection.stream("WatchFleet", pb.ListRequest())))

    def follow(self, changed: Callable[[], object]) -> None:
        """Keeps the attributes fresh, across restarts of the coordinator."""

        def tell(notice: str) -> None:
            self.notice = notice
            changed()

        self._tell = tell
        try:
            for message in self._connection.resumed("WatchFleet", pb.ListRequest, for_good=True):
                self.overview = from_wire(Overview, message)
                tell("")
        except NodeagentError as error:
            self.error = error
            changed()
