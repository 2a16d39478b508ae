"""Cuts a stretch of time into the days, weeks or months of this machine's time zone."""

from contextlib import suppress
from datetime import datetime, timedelta

from nodeagent.errors import RefusedError
from nodeagent.model.units import parse_duration

PERIODS = ("day", "week", "month")


def bounds(since: str, until: str | None, by: str | None) -> list[float]:
    now = datetime.now()
    start, end = _moment(since, "--since", now), _moment(until, "--until", now) if until else now
    if start >= end:
        raise RefusedError(f"--since ({start:%Y-%m-%d %H:%M}) must come before --until ({end:%Y-%m-%d %H:%M})")
    if by not in (None, *PERIODS):
        raise RefusedError(f"--by must be one of {', '.join(PERIODS)}, not {by!r:.80}")
    cuts = [start]
    while by and (cut := _next(cuts[-1], by)) < end:
        cuts.append(cut)
    return [cut.timestamp() for cut in (*cuts, end)]


def _moment(text: str, flag: str, now: datetime) -> datetime:
    for read in (datetime.fromisoformat, lambda text: now - timedelta(seconds=parse_duration(text))):
        with suppress(ValueError, OverflowError):
            if 1971 <= (moment := read(text.strip())).year <= now.year + 1:
                return moment.astimezone().replace(tzinfo=None)
    raise RefusedError(
        f"{flag} must be a date such as 2026-03-01, or a duration before now such as 30d, not {text!r:.80}"
    )


def _next(moment: datetime, by: str) -> datetime:
    """Weeks start on Monday."""
    day = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    if by == "month":
        return (day.replace(day=1) + timedelta(days=32)).replace(day=1)
    return day + timedelta(days=1 if by == "day" else 7 - day.weekday())
