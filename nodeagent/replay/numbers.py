"""Numbers with a decimal point or a decimal comma, and perhaps with their thousands set apart."""

import re
from collections.abc import Iterable

_SPELLINGS = {
    mark: re.compile(
        rf"""([+-]?) (\d* | [1-9]\d{{0,2}} (?:[{other}\s'\u2019]\d{{3}})+) (?:[{mark}](\d*))? (e[+-]?\d+)?""",
        re.VERBOSE | re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell which can be read in only one way, if there is one."""
    for cell in cells:
        if not cell.isdigit() and len(marks := list(_readings(cell))) == 1:
            return marks[0]
    return None


def parse_number(cell: str, mark: str | None) -> float:
    """Raises a ValueError whose text continues a sentence that starts with the cell."""
    if cell.isdecimal():
        return float(cell)
    readings = _readings(cell)
    if not readings:
        raise ValueError("is not a number")
    if mark is None:
        if len(set(readings.values())) > 1:
            raise ValueError(f"may be {min(readings.values()):g} or {max(readings.values()):g}")
        return next(iter(readings.values()))
    if mark not in readings:
        raise ValueError(f"does not go with the other numbers, whose decimal mark is {mark!r}")
    return readings[mark]


def _readings(cell: str) -> dict[str, float]:
    """By the decimal mark that each assumes."""
    readings = {}
    for mark, spelling in _SPELLINGS.items():
        if match := spelling.fullmatch(cell):
            sign, whole, fraction, exponent = match.groups("")
            if whole or fraction:
                readings[mark] = float(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}{exponent}")
    return readings
