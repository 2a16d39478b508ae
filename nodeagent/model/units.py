"""Durations, sizes and counts, as people type and read them."""

import re
from collections.abc import Sequence

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"\d{1,15}(?:\.\d+)?"


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `2h30m`, `1d` or `HH:MM:SS`."""
    typed = "".join(text.lower().split())
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d)", typed):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    if re.fullmatch(f"(?:{_NUMBER}[dhms])+", typed):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(f"({_NUMBER})([dhms])", typed))
    raise ValueError("a duration such as 90s, 15m, 2h30m, 1d or HH:MM:SS")


def parse_size(text: str) -> int:
    """Bytes, from `512MiB` or `40G`. Units are powers of 1024 however they are spelled, as in Slurm and nvidia-smi."""
    size = re.fullmatch(f"({_NUMBER})(?:([kmgt])(?:i?b|i)?|b)", "".join(text.lower().split()))
    if not size:
        raise ValueError("a size with a unit, such as 512MiB or 40G")
    return int(float(size[1]) * (1 << 10 * " kmgt".index(size[2] or " ")))


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    rest, parts = round(seconds), []
    for unit, length in _SECONDS.items():
        count, rest = divmod(rest, length)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts[:2])


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    return (
        ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    )


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts node-2 before node-10."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)] + [(name, 0)]
