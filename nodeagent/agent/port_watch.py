"""The InfiniBand ports as last read. A read asks the adapter's firmware, and can hang with it."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from nodeagent.doctor import infiniband
from nodeagent.doctor.infiniband import Port

_READS_MISSED = 4  # Then the last one no longer passes for the present.


class PortWatch:
    def __init__(self, read: Callable[[], Sequence[Port]] = infiniband.ports, interval: float = 15.0) -> None:
        self._read, self._interval = read, interval
        self._latest: tuple[Sequence[Port], float] = ((), 0.0)  # With the time until which they hold.
        # Not in an executor, for whose threads the agent would wait when it ends.
        threading.Thread(target=self._keep_reading, name="infiniband", daemon=True).start()

    def ports(self) -> Sequence[Port]:
        ports, good_until = self._latest
        return ports if time.monotonic() < good_until else ()

    def _keep_reading(self) -> None:
        while True:
            with suppress(OSError):  # The driver is being reloaded, say.
                self._latest = (self._read(), time.monotonic() + _READS_MISSED * self._interval)
            time.sleep(self._interval)
