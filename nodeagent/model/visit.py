"""A visit: one conversation with a running attempt, through the coordinator and the node's agent."""

from dataclasses import dataclass, field

from nodeagent.model.spec import Terminal

EXEC, KEYBOARD, FORWARD, STACKS = "exec", "keyboard", "forward", "stacks"  # What a visit is for.
OPENED, STDOUT, STDERR = "opened", "stdout", "stderr"  # The names of the answer's pieces.

# The coordinator sends no more input than this beyond what the job has taken. So nothing on the way there ever has to
# wait, and the end of a visit is seen even while a command ignores its input.
WINDOW_BYTES = 1 << 20


@dataclass(frozen=True)
class VisitQuery:
    attempt_id: str
    purpose: str  # Not an enum, so that a supervisor can refuse one from a later release in words.
    rank: int | None = None  # Through the whole job. Under Ray, a bundle's index, or None for the driver.
    command: tuple[str, ...] = ()
    terminal: Terminal | None = None
    port: int = 0


@dataclass(frozen=True)
class Input:
    """For a command, a terminal or a port in a job."""

    data: bytes = field(default=b"", repr=False)
    end: bool = False  # No more data follows.
    interrupt: bool = False  # SIGINT, for a command that has no terminal.
    resize: Terminal | None = None
