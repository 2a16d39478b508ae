"""Reads what people write, in TOML or as keyword arguments, into dataclasses. Every mistake is named."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from nodeagent.errors import RefusedError
from nodeagent.model.units import parse_duration, parse_size

T = TypeVar("T")

# Turns a value into the field's type, or raises a ValueError that completes "it must be ...".
Reader = Callable[[Any], Any]


def reads(reader: Reader) -> dict[str, Reader]:
    """The metadata of a field that people can set."""
    return {"reader": reader}


def read_values(kind: Any, table: object, where: Callable[[str], str]) -> dict[str, Any]:
    """The fields of `kind` that `table` sets. `where` says how the user knows a key: "--nodes", "nodes in FILE"."""
    if not isinstance(table, Mapping):
        raise RefusedError(f"{where('the settings')} must be a table, not {table!r:.80}")
    readers = {field.name: field.metadata["reader"] for field in fields(kind)}
    values = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_")
        if name not in readers:
            raise RefusedError(f"{where(key)} is not a setting", hint=closest(name, readers))
        if name in values:
            raise RefusedError(f"{where(key)} is set twice")
        if value is not None:
            try:
                values[name] = readers[name](value)
            except ValueError as error:
                # A flag that can be repeated comes as a tuple, which nobody typed.
                shown = ", ".join(map(repr, value)) if isinstance(value, tuple) and value else repr(value)
                raise RefusedError(f"{where(key)} must be {error}, not {shown:.80}") from None
    return values


def closest(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    known = sorted(choices)
    return next(iter(get_close_matches(word, known, n=1)), "one of " + ", ".join(known))


def text(value: Any) -> str:
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        raise ValueError("text")
    return str(value)


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


def switch(value: Any) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).strip().lower() == "true"


def whole_number(least: int, most: int) -> Reader:
    return partial(_whole_number, least, most)  # Not a closure: the job files' schema reads the bounds.


def _whole_number(least: int, most: int, value: Any) -> int:
    if not re.fullmatch(r"\s*[-+]?\d{1,30}\s*", str(value)) or not least <= int(value) <= most:
        raise ValueError(f"a whole number from {least} to {most}")
    return int(value)


def cpu_count(value: Any) -> float:
    try:
        count = float(str(value))
    except ValueError:
        count = math.nan
    if not 0.001 <= count <= 1_000_000:
        raise ValueError("a number of CPUs, such as 8 or 0.5")
    return count


def duration(value: Any) -> float:
    return parse_duration(str(value))


def size(value: Any) -> int:
    """A bare number in text is refused: `--memory 64` means megabytes to Slurm's users and gigabytes to others."""
    found = value if type(value) is int else parse_size(str(value))
    if not 0 < found < 1 << 62:
        raise ValueError("a size above 0, such as 512MiB or 40G")
    return found


def variables(value: Any) -> dict[str, str]:
    """From a table, or from a list of NAME=VALUE."""
    if isinstance(value, Mapping):
        if not all(type(item) in (str, int) or hasattr(item, "__fspath__") for item in value.values()):
            raise ValueError("a table whose values are in quotes")  # TOML has already turned 1e5 into 100000.0.
        return {str(name): str(item) for name, item in value.items()}
    pairs = [pair.partition("=") for pair in texts(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("NAME=VALUE")
    return {name: item for name, _, item in pairs}
