"""Pseudo-terminals."""

import fcntl
import os
import signal
import termios

from nodeagent.model.spec import Terminal

_IUTF8 = 0o40000  # Backspace erases a whole character.
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP)


def open_pair(wanted: Terminal) -> tuple[int, int]:
    """Our end, and the command's."""
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[0] |= _IUTF8
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    resize(ours, wanted)
    return ours, theirs


def resize(ours: int, size: Terminal) -> None:
    termios.tcsetwinsize(ours, (size.rows & 0xFFFF, size.columns & 0xFFFF))


def variables(wanted: Terminal | None) -> dict[str, str]:
    return {"TERM": wanted.kind} if wanted and wanted.kind else {}


def obey() -> None:
    """In a new session, before exec: makes Ctrl-C work, even under an agent that was started with nohup or `&`."""
    for number in _FROM_A_TERMINAL:
        signal.signal(number, signal.SIG_DFL)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
