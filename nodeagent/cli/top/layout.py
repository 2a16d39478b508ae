"""What `top` shows, as lines of styled text."""

import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from nodeagent.cli.common import one_line
from nodeagent.model.overview import UNKNOWN, Holder, NodeRow, Overview
from nodeagent.model.status import GpuState, NodeState
from nodeagent.model.units import counted, format_duration


class Style(StrEnum):
    """As SGR parameters."""

    PLAIN = ""
    BOLD = "1"
    FAINT = "2"
    BAD = "31"
    GOOD = "32"
    ODD = "35"
    WASTED = "30;43"


Span = tuple[str, Style]
Line = Sequence[Span]

_MARKS = {
    GpuState.FREE: (".", Style.FAINT),
    GpuState.FOREIGN: ("ext", Style.ODD),
    GpuState.QUARANTINED: ("out", Style.BAD),
    GpuState.MISSING: ("lost", Style.BAD),
}
_WIDEST_COLUMN = 32


@dataclass(frozen=True)
class Table:
    title: str
    header: Line
    rows: Sequence[Line]
    left_out: int = 0  # Rows that the coordinator does not send.


def everything(overview: Overview) -> Iterator[Line]:
    yield summary(overview)
    for table in tables(overview):
        yield from excerpt(table, len(table.rows) + 3)


def summary(overview: Overview) -> Line:
    reachable = [node for node in overview.nodes if node.state is not NodeState.UNREACHABLE]
    total, idle = sum(len(node.states) for node in overview.nodes), sum(sum(node.idle) for node in overview.nodes)
    free = sum(node.states.count(GpuState.FREE) for node in reachable if node.state is NodeState.READY)
    held = sum(node.states.count(GpuState.ALLOCATED) for node in reachable)
    kind = "simulated GPU" if any(node.simulated for node in overview.nodes) else "GPU"
    return [
        (counted(total, kind), Style.BOLD),
        (f" on {counted(len(overview.nodes), 'node')}: {free} free, {held} allocated", Style.PLAIN),
        (f" ({idle} idle)" if idle else "", Style.WASTED),
        (f", {total - free - held} unavailable" if total > free + held else "", Style.BAD),
        (f"; {len(overview.holders)} running, {overview.queued} queued", Style.PLAIN),
    ]


def tables(overview: Overview) -> list[Table]:
    return [_nodes(overview), _holders(overview), _queue(overview)]


def excerpt(table: Table, height: int, first: int = 0) -> Iterator[Line]:
    """At most `height` lines: a gap, the header, rows, and how many are not shown."""
    fits = len(table.rows) + 2 <= height and not table.left_out
    shown = table.rows[first:][: max(height - (2 if fits else 3), 0)]
    yield from ([], table.header, *shown)
    if more := len(table.rows) - first - len(shown) + table.left_out:
        yield [(f"and {more} more", Style.FAINT)]


def shares(tables: Sequence[Table], height: int) -> list[int]:
    """Each table gets an equal part of the height, and what one does not need goes to the others."""
    wanted = [len(table.rows) + 2 + bool(table.left_out) for table in tables]
    given = [0] * len(tables)
    for done, index in enumerate(sorted(range(len(tables)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], (height - sum(given)) // (len(tables) - done))
    return given


def plain(line: Line) -> str:
    return "".join(text for text, _ in line).rstrip()


def columns(text: str) -> int:
    """How many a terminal gives it."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def cut(text: str, width: int) -> str:
    text = text[:width]
    while columns(text) > width:
        text = text[:-1]
    return text


def _nodes(overview: Overview) -> Table:
    holders = {holder.id: holder for holder in overview.holders}
    slots = sorted({index for node in overview.nodes for index in node.indexes})

    def row(node: NodeRow) -> Iterator[str | Span]:
        marks = {index: _mark(node, position) for position, index in enumerate(node.indexes)}
        yield node.name
        yield from (marks.get(index, "") for index in slots)
        yield _mean(node.memory)
        if node.state is NodeState.READY:
            yield _occupants(node, holders)
        else:
            yield "; ".join(filter(None, [f"{node.state}: {node.reason}", _occupants(node, holders)])), Style.BAD

    header = ["NODE", *(f"{index:>4}" for index in slots), "MEM", "USED BY"]
    return _table("nodes", header, map(row, overview.nodes))


def _mark(node: NodeRow, position: int) -> Span:
    if node.state is NodeState.UNREACHABLE:
        text, style = "?", Style.FAINT
    elif node.states[position] is GpuState.FREE and node.state is not NodeState.READY:
        text, style = _MARKS[GpuState.QUARANTINED]  # No job can be given it.
    elif node.states[position] in _MARKS:
        text, style = _MARKS[node.states[position]]
    elif node.idle[position]:
        text, style = "idle", Style.WASTED
    else:
        text, style = "held" if node.utilization[position] == UNKNOWN else f"{node.utilization[position]}%", Style.GOOD
    return text.rjust(4), style


def _occupants(node: NodeRow, holders: Mapping[str, Holder]) -> str:
    names = (f"{holders[each].user} ({holders[each].name})" if each in holders else each for each in node.holders)
    return ", ".join(dict.fromkeys(filter(None, names)))


def _holders(overview: Overview) -> Table:
    gpus: defaultdict[str, list[tuple[NodeRow, int]]] = defaultdict(list)
    for node in overview.nodes:
        for position, holder in enumerate(node.holders):
            gpus[holder].append((node, position))

    def row(job: Holder) -> Sequence[str | Span]:
        busy = _mean(node.utilization[position] for node, position in gpus[job.id])
        memory = _mean(node.memory[position] for node, position in gpus[job.id])
        idle = sum(node.idle[position] for node, position in gpus[job.id])
        waste = (str(idle), Style.WASTED) if idle else "-"
        return job.id, job.name, job.user, str(job.gpus), busy, memory, waste, _since(job.started_at), job.state

    largest_first = sorted(overview.holders, key=lambda job: -job.gpus)
    header = ["RUNNING", "NAME", "USER", "GPUS", "BUSY", "MEM", "IDLE", "FOR", "STATE"]
    return _table("running", header, map(row, largest_first))


def _queue(overview: Overview) -> Table:
    rows = (
        [job.id, job.name, job.user, str(job.gpu_count or "-"), _since(job.submitted_at), job.reason]
        for job in overview.queue
    )
    header = ["QUEUED", "NAME", "USER", "GPUS", "FOR", "REASON"]
    return _table("queue", header, rows, overview.queued - len(overview.queue))


def _table(title: str, header: Sequence[str], rows: Iterable[Iterable[str | Span]], left_out: int = 0) -> Table:
    """Lines up all but the last column. What users wrote is made harmless here."""
    cells = [[(name, Style.BOLD) for name in header], *([*map(_harmless, row)] for row in rows)]
    widths = [min(max(columns(text) for text, _ in column), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]

    def line(row: Sequence[Span]) -> Iterator[Span]:
        for (text, style), width in zip(row[:-1], widths, strict=False):
            yield (text := cut(text, width)), style
            yield " " * (width - columns(text) + 2), Style.PLAIN
        yield row[-1]

    first, *rest = ([*line(row)] for row in cells)
    return Table(title, first, rest, left_out)


def _harmless(cell: str | Span) -> Span:
    text, style = (cell, Style.PLAIN) if isinstance(cell, str) else cell
    return text if text.isprintable() else one_line(text).replace("\t", " "), style


def _mean(percents: Iterable[int]) -> str:
    known = [each for each in percents if each != UNKNOWN]
    return f"{round(sum(known) / len(known))}%" if known else "-"


def _since(moment: float | None) -> str:
    return "-" if moment is None else format_duration(max(time.time() - moment, 0))
