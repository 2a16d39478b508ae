"""`top` in a terminal: drawn again when the fleet changes, at a key, at a resize, and each second for its clocks."""

import os
import re
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nodeagent.cli.top import layout
from nodeagent.cli.top.layout import Line, Style, Table
from nodeagent.client.fleet_feed import FleetFeed

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"  # Other screen, no cursor, no wrap.
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[A-Z~])|(.)", re.DOTALL)
_FAR = 10**9


@dataclass
class _View:
    focus: int | None = None  # The table that has the whole screen.
    first: int = 0

    def press(self, key: str, page: int, tables: int) -> None:
        moves = {"A": -1, "k": -1, "B": 1, "j": 1, "5~": -page, "6~": page, " ": page, "H": -_FAR, "F": _FAR}
        if key == "\t":
            self.focus = 0 if self.focus is None else self.focus + 1 if self.focus + 1 < tables else None
            self.first = 0
        elif key in moves:
            self.focus, self.first = self.focus or 0, self.first + moves[key]

    def lines(self, tables: Sequence[Table], height: int) -> Iterator[Line]:
        if self.focus is None:
            for table, share in zip(tables, layout.shares(tables, height), strict=True):
                yield from layout.excerpt(table, share)
            return
        table = tables[self.focus]
        self.first = max(min(self.first, len(table.rows) - height + 3), 0)
        yield from layout.excerpt(table, height, self.first)


def show(feed: FleetFeed) -> None:
    view, keyboard = _View(), sys.stdin.fileno()
    with _whole_screen(keyboard) as (rung, bell):
        threading.Thread(target=feed.follow, args=[lambda: os.write(bell, b"\0")], daemon=True).start()
        while not feed.error:
            width, height = os.get_terminal_size()
            width, height, tables = width or 80, height or 24, layout.tables(feed.overview)
            body = [layout.summary(feed.overview), *view.lines(tables, height - 2)][: height - 1]
            body += [[]] * (height - 1 - len(body))
            _draw([*body, _footer(feed.notice, "all" if view.focus is None else tables[view.focus].title)], width)
            ready = select.select([keyboard, rung], [], [], 1)[0]
            if rung in ready:
                os.read(rung, 4096)
            if keyboard in ready:
                for sequence, character in _KEY.findall(os.read(keyboard, 4096).decode(errors="replace") or "q"):
                    if character in ("q", "Q"):
                        return
                    view.press(sequence or character, max(height - 5, 1), len(tables))
    raise feed.error


def _footer(notice: str, showing: str) -> Line:
    if notice:
        return [(notice, Style.WASTED)]
    return [(f"[{showing}]  Tab next  arrows scroll  q quit     . free  ext foreign  out quarantined", Style.FAINT)]


def _draw(lines: Sequence[Line], width: int) -> None:
    coloured = not os.environ.get("NO_COLOR")

    def painted(line: Line) -> Iterator[str]:
        room = width
        for text, style in line:
            room -= layout.columns(text := layout.cut(text, room))
            yield f"\x1b[{style}m{text}\x1b[m" if text and style and coloured else text
        yield "\x1b[K" if room else ""

    _write("\x1b[H" + "\r\n".join("".join(painted(line)) for line in lines))


@contextmanager
def _whole_screen(keyboard: int) -> Iterator[tuple[int, int]]:
    """Gives both ends of a pipe to which a resize writes. The terminal is put back on leaving, and while suspended."""
    settings, (rung, bell) = termios.tcgetattr(keyboard), os.pipe()

    def take(*_: object) -> None:
        tty.setcbreak(keyboard, termios.TCSADRAIN)
        _write(_ENTER)
        os.write(bell, b"\0")

    def give_back() -> None:
        _write(_LEAVE)
        termios.tcsetattr(keyboard, termios.TCSADRAIN, settings)

    def suspend(*_: object) -> None:
        give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        take()

    signal.signal(signal.SIGWINCH, lambda *_: os.write(bell, b"\0"))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGTSTP, suspend)
    take()
    try:
        yield rung, bell
    finally:
        give_back()


def _write(text: str) -> None:
    """Past `sys.stdout`'s buffer, which a signal handler may not enter twice."""
    data = text.encode(sys.stdout.encoding, errors="replace")
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]
