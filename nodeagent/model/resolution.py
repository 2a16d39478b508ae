"""The versions that were chosen for an attempt's unlocked venvs, as they travel: a line for each group, in order.

A line is empty until its group's first node has spoken, and for good if the group needs none of its own.
"""

from collections.abc import Mapping

from nodeagent.model.spec import MAX_GROUPS


def by_group(text: str | None) -> dict[int, str]:
    return {group: line for group, line in enumerate((text or "").split("\n", MAX_GROUPS - 1)) if line}


def as_text(lines: Mapping[int, str]) -> str | None:
    return "\n".join(lines.get(group, "") for group in range(max(lines) + 1)) if lines else None


def merged(known: str | None, news: str | None) -> str | None:
    """What is known stands, since other nodes may be installing it already."""
    return as_text(by_group(news) | by_group(known)) if news else known
