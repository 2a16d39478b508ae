"""Which of a node's free GPUs go together."""

from collections.abc import Sequence

from nodeagent.model.gpu import Gpu


def choose(free: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    """`count` of them. Both `free` and the result are by ascending index."""
    return tuple(free[:count])
