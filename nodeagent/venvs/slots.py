"""Keeps a node's builds few, so that they do not starve the training beside them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from nodeagent.venvs.disk import try_lock

SLOTS = 2
_RETRY = 0.2  # No lock can be waited for together with another.


@contextmanager
def build_slot(folder: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    for tries in count(1):
        with open(folder / str(tries % SLOTS), "a") as slot:
            if try_lock(slot.fileno()):
                yield
                return
        if tries == SLOTS:
            on_wait()
        if tries % SLOTS == 0:
            time.sleep(_RETRY)
