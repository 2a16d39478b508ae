"""A replay as an SVG picture: who held which GPUs, above the length of the queue."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate, groupby

from nodeagent.model.units import counted
from nodeagent.replay.report import LARGE_GPUS, gpu_seconds
from nodeagent.replay.trace import UNIT_SECONDS, Fleet
from nodeagent.scheduler.replay import Run

MAX_DETAILED_JOBS = 500  # More are drawn to the nearest pixel, so the picture's area bounds the size of the file.

_LEFT, _TOP, _WIDTH, _QUEUE_HEIGHT = 80, 84, 1200, 110
_COLOURS = ("#2f6db5", "#e8862a", "#3d9a50", "#cf4446", "#8a62b8", "#22a5b5", "#d873b4", "#8c5a45")
_OTHERS_COLOUR = "#98a0a8"
_SIZES = {1: "1 GPU", 2: "2 to 7 GPUs", 8: f"8 to {LARGE_GPUS - 1} GPUs", LARGE_GPUS: f"{LARGE_GPUS} GPUs and up"}
_STYLE = (
    "text{font:12px sans-serif;fill:#222}.title{font-size:16px;font-weight:bold}.end{text-anchor:end}"
    ".middle{text-anchor:middle}.job{stroke:#fff;stroke-width:.5}.owner{fill:#fff;pointer-events:none}"
)


def draw(runs: Sequence[Run], fleet: Fleet, unit: str, title: str) -> str:
    return "\n".join(_Timeline(runs, fleet, unit).elements(title))


class _Timeline:
    def __init__(self, runs: Sequence[Run], fleet: Fleet, unit: str) -> None:
        self._runs, self._fleet, self._unit = runs, fleet, unit
        self._detailed = len(runs) <= MAX_DETAILED_JOBS
        ends = sorted(run.end for run in runs)
        self._horizon = ends[-1] or 1
        if not self._detailed:  # A few jobs that run on for weeks would squeeze all the others into a corner.
            busy_until = max(ends[len(ends) * 95 // 100], *(run.start for run in runs))
            self._horizon = min(self._horizon, 1.1 * busy_until or math.inf)
        self._height = min(max(fleet.nodes * fleet.gpus * 14, 120), 560)
        self._queue_bottom = _TOP + self._height + 34 + _QUEUE_HEIGHT

        usage: dict[str, float] = defaultdict(float)
        for run in runs:
            usage[run.job.user] += gpu_seconds(run)
        self._users = sorted(filter(None, usage), key=lambda user: (-usage[user], user))
        self._colours = dict(zip(self._users or _SIZES.values(), _COLOURS, strict=False))

    def elements(self, title: str) -> Iterator[str]:
        width, height = _LEFT + _WIDTH + 40, self._queue_bottom + 50
        size = f'width="{width}" height="{height}"'
        yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">'
        yield f'<style>{_STYLE}</style><rect {size} fill="#fff"/>'
        yield _text(_LEFT, 28, title, "title")
        yield from self._legend()
        yield _rect(_LEFT, _TOP, _WIDTH, self._height, "#f1f3f5")
        yield from self._each_job() if self._detailed else self._merged_jobs()
        yield from self._node_axis()
        yield from self._queue()
        yield from self._time_axis()
        yield "</svg>\n"

    def _x(self, seconds: float) -> float:
        return _LEFT + _WIDTH * min(seconds / self._horizon, 1)

    def _y(self, row: float) -> float:
        return _TOP + self._height * row / (self._fleet.nodes * self._fleet.gpus)

    def _colour(self, run: Run) -> str:
        key = run.job.user if self._users else _SIZES[max(size for size in _SIZES if size <= run.job.gpus)]
        return self._colours.get(key, _OTHERS_COLOUR)

    def _bands(self, run: Run) -> Iterator[tuple[float, float]]:
        """The top and bottom of each stretch of adjacent GPUs."""
        rows = sorted(node * self._fleet.gpus + index for node, index in run.gpus)
        for _, stretch in groupby(enumerate(rows), key=lambda each: each[1] - each[0]):
            adjacent = [row for _, row in stretch]
            yield self._y(adjacent[0]), self._y(adjacent[-1] + 1)

    def _legend(self) -> Iterator[str]:
        entries = list(self._colours.items())
        if any(self._colour(run) == _OTHERS_COLOUR for run in self._runs):
            entries.append(("others", _OTHERS_COLOUR))
        for position, (name, colour) in enumerate(entries):
            x = _LEFT + position * 136
            yield _rect(x, 42, 12, 12, colour) + _text(x + 17, 52, _shortened(name, 16))

    def _each_job(self) -> Iterator[str]:
        for run in self._runs:
            job, left = run.job, self._x(run.start)
            width = max(self._x(run.end) - left, 1)
            waited, ran = (each / UNIT_SECONDS[self._unit] for each in (run.start - job.submit, run.end - run.start))
            owner = f"{_shortened(job.user, 100)}: " if job.user else ""
            tooltip = f"{owner}{counted(job.gpus, 'GPU')}, waited {waited:g} and ran {ran:g} {self._unit}"
            yield f"<g><title>{_escaped(tooltip)}</title>"
            for top, bottom in self._bands(run):
                yield _rect(left, top, width, bottom - top, self._colour(run), "job")
                if job.user and bottom - top >= 13 and width >= 40:
                    yield _text(left + 4, (top + bottom) / 2 + 4, _shortened(job.user, int(width / 8) - 1), "owner")
            yield "</g>"

    def _merged_jobs(self) -> Iterator[str]:
        outlines = defaultdict(list)
        for run in self._runs:
            left, right = round(self._x(run.start)), round(self._x(run.end))
            for top, bottom in self._bands(run) if right > left else ():
                if height := round(bottom) - round(top):
                    outlines[self._colour(run)].append(f"M{left} {round(top)}H{right}v{height}H{left}z")
        for colour, boxes in outlines.items():
            yield f'<path fill="{colour}" shape-rendering="crispEdges" d="{"".join(boxes)}"/>'

    def _node_axis(self) -> Iterator[str]:
        yield _text(_LEFT, _TOP - 8, "GPUs, by node")
        for node in range(0, self._fleet.nodes, math.ceil(_round_step(self._fleet.nodes))):
            y = self._y(node * self._fleet.gpus)
            yield _rect(_LEFT - 6, y, 6, 1, "#222") + _text(_LEFT - 9, y + 10, f"node {node}", "end")

    def _queue(self) -> Iterator[str]:
        changes: Counter[float] = Counter()
        for run in self._runs:
            changes[run.job.submit] += 1
            changes[run.start] -= 1
        moments = sorted(changes)
        steps = list(zip(moments, accumulate(changes[moment] for moment in moments), strict=True))
        longest, bottom = max(1, *(length for _, length in steps)), self._queue_bottom
        outline = f"M{_LEFT} {bottom}"
        for x, column in groupby(steps, key=lambda step: round(self._x(step[0]))):
            ys = [bottom - _QUEUE_HEIGHT * length / longest for _, length in column]
            outline += f"H{x}V{min(ys):.1f}h1V{ys[-1]:.1f}"  # The peak shows, however brief.
        top = bottom - _QUEUE_HEIGHT
        yield _text(_LEFT, top - 8, "Jobs in the queue") + _rect(_LEFT, top, _WIDTH, _QUEUE_HEIGHT, "#f1f3f5")
        yield f'<path id="queue" fill="#56606b" d="{outline}z"/>'
        yield _text(_LEFT - 9, top + 10, f"{longest:,}", "end") + _text(_LEFT - 9, bottom, "0", "end")

    def _time_axis(self) -> Iterator[str]:
        unit_seconds, y = UNIT_SECONDS[self._unit], self._queue_bottom
        step = _round_step(self._horizon / unit_seconds)
        for tick in range(int(self._horizon / unit_seconds / step) + 1):
            x = self._x(tick * step * unit_seconds)
            yield _rect(x, y, 1, 5, "#222") + _text(x, y + 18, f"{tick * step:,.10g}", "middle")
        beyond = sum(run.end > self._horizon for run in self._runs)
        note = f"; {counted(beyond, 'job')} still running at the right edge" if beyond else ""
        yield _text(_LEFT + _WIDTH / 2, y + 38, f"{self._unit} since the first submission{note}", "middle")


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts `span` into at most ten."""
    power = 10.0 ** math.floor(math.log10(span / 10))
    return next((power * factor for factor in (1, 2, 5) if span <= 10 * power * factor), power * 10)


def _rect(x: float, y: float, width: float, height: float, colour: str, style: str = "") -> str:
    box = f'x="{x:.1f}" y="{y:.2f}" width="{width:.1f}" height="{height:.2f}"'
    return f'<rect {box} fill="{colour}" class="{style}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{_escaped(text)}</text>'


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _escaped(text: str) -> str:
    """XML has no way to write most control characters."""
    return escape("".join(c if c.isprintable() else "\ufffd" for c in text))
