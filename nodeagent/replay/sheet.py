"""Named columns of a CSV file, as spreadsheets and scripts save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nodeagent.errors import RefusedError
from nodeagent.textfile import read_text

MAX_MIB = 64
MAX_ROWS = 500_000
MAX_HEADER_LINE = 100
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # By name, for each known column that the file has.


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    columns: dict[str, int]  # Each known one's position, from 0.
    rows: list[Row]

    def refusal(self, row: Row, name: str, problem: str, hint: str | None = None) -> RefusedError:
        cell = row.cells[name]
        shown = repr(cell if len(cell) <= 40 else cell[:40] + "...") if cell else "an empty cell"
        place = f"{self.path}, line {row.line}, column {self.columns[name] + 1} ({name})"
        return RefusedError(f"{place}: {shown} {problem}", hint)


def read_sheet(path: Path, required: Sequence[str], optional: Sequence[str]) -> Sheet:
    """Skips whatever is above the header, and below it blank rows, `#` comments and repeats of the header."""
    file = io.StringIO(read_text(path, MAX_MIB).removesuffix("\x1a"))  # Some Windows programs end with Ctrl-Z.
    top = list(islice(file, MAX_HEADER_LINE))
    header_line, delimiter, header = _header(path, top, required)
    columns = {name: header.index(name) for name in (*required, *optional) if name in header}
    for name in columns:
        if header.count(name) > 1:
            raise RefusedError(f"{path}, line {header_line}: two columns are named {name}", "rename one of them")

    file.seek(0)
    rows: list[Row] = []
    for line, cells in _records(path, islice(file, header_line, None), header_line + 1, delimiter):
        if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]):
            raise RefusedError(
                f"{path}, line {line}: there are {len(cells)} cells, and the header has {len(header)}",
                f"quotes around a cell that holds {delimiter!r}",
            )
        known = {name: cells[position] if position < len(cells) else "" for name, position in columns.items()}
        if _name(known[required[0]]) != required[0]:
            rows.append(Row(line, known))
        if len(rows) > MAX_ROWS:
            raise RefusedError(f"{path} is over the limit of {MAX_ROWS:,} rows", "a shorter period")
    return Sheet(path, delimiter, columns, rows)


def _header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names every required column: its number, its delimiter and its names."""
    problem, fewest_missing = f"{path} has no header in its first {MAX_HEADER_LINE} lines", len(required)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                names = [_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
                missing = [name for name in required if name not in names]
                if not missing:
                    return number, delimiter, names
                if len(missing) < fewest_missing:
                    problem = f"{path}, line {number}: the header has no column named {' or '.join(missing)}"
                    fewest_missing = len(missing)
    raise RefusedError(problem, f"a first line such as {','.join(required)}")


def _name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip("\ufeff#").strip().lower())


def _records(path: Path, lines: Iterator[str], first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on."""
    # Strict, or an unclosed quote would silently swallow the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first + reader.line_num
    except csv.Error as error:
        raise RefusedError(f"{path}, line {line}: {error}", "look for a stray or unclosed quote") from None
