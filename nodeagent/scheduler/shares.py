"""Each user's recent GPU time."""

import math
from collections import Counter

HALF_LIFE = 86_400.0
MEMORY = 10 * HALF_LIFE  # What is older counts for less than a thousandth.
_AHEAD = 3600.0  # What a user holds counts for this long in advance, so that GPUs freed together are shared out.
_LIFETIME = HALF_LIFE / math.log(2)


class Shares:
    def __init__(self) -> None:
        self.held: Counter[str] = Counter()  # GPUs, by user.
        self._used: dict[str, tuple[float, float]] = {}  # By user: decayed GPU seconds, and as of when.

    def standing(self, user: str, now: float) -> float:
        """The lowest goes first."""
        return self._usage(user, now) + self.held[user] * _AHEAD

    def change(self, user: str, gpus: int, now: float) -> None:
        """From now on, the user holds so many more, or fewer."""
        self._used[user] = self._usage(user, now), now
        self.held[user] += gpus

    def charge(self, user: str, gpus: int, start: float, end: float, now: float) -> None:
        """For GPUs that were held before this object was told of any."""
        self._used[user] = self._usage(user, now) + gpus * _LIFETIME * (_left(now - end) - _left(now - start)), now

    def _usage(self, user: str, now: float) -> float:
        used, then = self._used.get(user, (0.0, now))
        return used * (left := _left(now - then)) + self.held[user] * _LIFETIME * (1 - left)


def _left(seconds: float) -> float:
    return math.exp(-max(seconds, 0) / _LIFETIME)
