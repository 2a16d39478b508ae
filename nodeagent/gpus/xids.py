"""One GPU's Xids, by NVML event.

An Xid must be passed on at once, and also before any later sample is. A thread that waits for events gives the first
but not the second: nothing tells whether it is holding one that it has yet to pass on. So the GPU is registered in two
event sets, and each receives every Xid. The thread waits on one, each sample empties the other, and whichever is the
first to count an Xid passes it on.
"""

import threading
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import pynvml

from nodeagent.gpus.health import is_benign
from nodeagent.gpus.reader import GpuListener
from nodeagent.model.gpu import Xid

_RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older versions of pynvml lack.
_RECOVERY_ACTION_SECONDS = 0.02
_WAIT_MILLISECONDS = 60_000
_RETRY_SECONDS = 1.0
_MAX_CATCH_UP = 1000  # Or a storm could keep a sample from ever ending.


def recovery_action(handle: Any) -> int | None:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else None


class XidWatch:
    """Raises NVMLError where the GPU cannot be watched. The listener is called from any thread."""

    def __init__(self, handle: Any, uuid: str, listener: GpuListener) -> None:
        self._handle, self._uuid, self._listener = handle, uuid, listener
        with ExitStack() as undo:
            self._awaited, self._emptied = _EventSet(handle, undo), _EventSet(handle, undo)
            undo.pop_all()
        self._lock = threading.Lock()  # Held while an Xid is counted and passed on.
        self._passed_on: Counter[int] = Counter()
        self._asking: threading.Thread | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._wait, daemon=True).start()

    def catch_up(self) -> None:
        """Returns once the Xids that were raised before the call have been passed on."""
        with suppress(pynvml.NVMLError):
            for _ in range(_MAX_CATCH_UP):
                if (code := self._emptied.next_code(0)) is None:
                    return
                self._count(self._emptied, code)

    def close(self) -> None:
        self._closed.set()
        self._emptied.free()

    def _wait(self) -> None:
        failing = False
        while not self._closed.is_set():
            try:
                code = self._awaited.next_code(_WAIT_MILLISECONDS)
            except pynvml.NVMLError:
                # A GPU can fall off the bus with no Xid. From then on, every wait fails at once.
                if not failing:
                    self._listener.suspect()
                failing = True
                self._closed.wait(_RETRY_SECONDS)
                continue
            failing = False
            if code is not None:
                self._count(self._awaited, code)
        self._awaited.free()

    def _count(self, events: "_EventSet", code: int) -> None:
        with self._lock:
            events.seen[code] += 1
            if events.seen[code] > self._passed_on[code] and not self._closed.is_set():
                self._passed_on[code] += 1
                # A crashing job raises benign Xids in bursts, and a question for each would hold up a grave one.
                action = None if is_benign(code) else self._prompt_recovery_action()
                self._listener.xid(Xid(self._uuid, code, action))

    def _prompt_recovery_action(self) -> int | None:
        """None unless the driver answers at once: the fault behind an Xid may well block the question."""
        if self._asking is not None and self._asking.is_alive():
            return None
        answer = None

        def ask() -> None:
            nonlocal answer
            with suppress(pynvml.NVMLError):
                answer = recovery_action(self._handle)

        self._asking = threading.Thread(target=ask, daemon=True)
        self._asking.start()
        self._asking.join(_RECOVERY_ACTION_SECONDS)
        return answer


class _EventSet:
    def __init__(self, handle: Any, undo: ExitStack) -> None:
        self.seen: Counter[int] = Counter()
        self._set = pynvml.nvmlEventSetCreate()
        undo.callback(self.free)
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._set)

    def next_code(self, milliseconds: int) -> int | None:
        try:
            return int(pynvml.nvmlEventSetWait_v2(self._set, milliseconds).eventData)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_TIMEOUT:
                return None
            raise

    def free(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(self._set)
