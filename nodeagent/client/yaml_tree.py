"""Reads YAML into a tree that keeps every value as it was typed, and the line that it was typed on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nodeagent.errors import RefusedError
from nodeagent.textfile import MAX_BYTES, read_text, remedy

MAX_DEPTH = 16
MAX_VALUES = 20_000  # This and the next count what an alias stands for each time that it is used.
MAX_CHARACTERS = 2 * MAX_BYTES

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool")}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# YAML takes a no-break space for a letter, and a title for the start of a value, and so would blame some other line.
_MISLEADING = re.compile(r"^[ -]*\xa0|^ *[\w-]+:\xa0|^(?:```|;|//)|\A(?:\s*\n)?\w[^:\n]*\n", re.MULTILINE)


@dataclass(frozen=True)
class Item:
    value: str | list[Item] | dict[str, Item]
    where: str  # FILE:LINE, of its key if it has one.
    null: bool = False  # YAML would read it as no value: nothing at all, `~` or `null`.

    def refusal(self, message: str, hint: str | None = None) -> RefusedError:
        return RefusedError(f"{self.where}: {message}", hint)


def read_yaml(path: Path) -> Item:
    text = read_text(path)
    if found := _MISLEADING.search(text):
        above = text.count("\n", 0, found.end() - 1)
        hint = remedy(text.split("\n")[above]) or "lines such as `command: python train.py`"
        raise RefusedError(f"{path}:{above + 1}: this is not a setting in YAML", hint)
    try:
        composer = _Composer(text, path)
        try:
            root = composer.get_single_node()
        except (ValueError, OverflowError):  # PyYAML does not check the numbers in escapes such as "\UFFFFFFFF".
            raise RefusedError(f"{path}:{composer.line + 1}: this is not valid YAML") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RefusedError(f"{path}:{line}: there is a character that YAML forbids", "save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(path, text, error) from None
    return Item({}, f"{path}:1") if root is None else _Expander(path).item(root, root, 0)


def _not_yaml(path: Path, text: str, error: yaml.MarkedYAMLError) -> RefusedError:
    """Without the line itself, which PyYAML would quote: it may hold a password."""
    unclosed = "quoted scalar" in (error.context or "") or "flow" in (error.context or "")
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        hint = "spaces in place of tabs"
    elif "single document" in (error.context or ""):
        hint = "one job in each file"
    elif unclosed:
        hint = "close the quote or the bracket; in brackets, put quotes around a value that has any of , [ ] { }"
    else:
        hint = "line up the indentation; put quotes around a value that holds ': ' or starts with one of * & % @ `"
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return RefusedError(f"{path}:{mark.line + 1}: this is not valid YAML: {problem:.200}", hint)


class _Composer(yaml.BaseLoader):
    """Stops at a limit as soon as it is passed, and not at the end of the file."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._values = path, 0

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise RefusedError(f"{self._path}:{self.line + 1}: this is nested more than {MAX_DEPTH} deep")
        super().fetch_more_tokens()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._values += 1
        if self._values > MAX_VALUES:
            raise RefusedError(f"{self._path}:{self.line + 1}: the file has more than {MAX_VALUES} values")
        return super().compose_node(parent, index)


class _Expander:
    """Follows aliases and merge keys."""

    def __init__(self, path: Path) -> None:
        self._path, self._values, self._characters = path, 0, 0

    def item(self, node: yaml.Node, key: yaml.Node, depth: int) -> Item:
        where = f"{self._path}:{key.start_mark.line + 1}"
        self._values += 1
        self._characters += len(node.value)
        if depth > MAX_DEPTH:
            raise RefusedError(f"{where}: this is nested more than {MAX_DEPTH} deep, or holds an alias of itself")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise RefusedError(f"{where}: aliases expand the file to more than {MAX_VALUES} values or 2 MiB")
        if node.tag not in _PLAIN_TAGS:
            raise RefusedError(f"{where}: the tag {node.tag:.80} has no meaning here", "quotes around the value")
        if isinstance(node, yaml.MappingNode):
            return Item(self._mapping(node, depth + 1), where)
        if not isinstance(node, yaml.ScalarNode):
            return Item([self.item(each, each, depth + 1) for each in node.value], where)
        if _NOT_TEXT.search(node.value):
            raise RefusedError(f"{where}: an escape here stands for no character that a job can be given")
        return Item(node.value, where, null=not node.style and node.value in ("", "~", "null", "Null", "NULL"))

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Item]:
        own: dict[str, Item] = {}
        for key_node, value_node in node.value:
            key = self.item(key_node, key_node, depth)
            if not isinstance(key.value, str):
                raise key.refusal("a key must be text", "quotes around a value that starts with { or [")
            if key.value in own:
                raise key.refusal(f"{key.value:.80} is set twice; the first is at {own[key.value].where}", "keep one")
            own[key.value] = self.item(value_node, key_node, depth)
        if (merge := own.pop("<<", None)) is not None:
            for source in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise merge.refusal("<< takes a mapping, or a list of them", "<<: *NAME")
                own |= {name: item for name, item in source.value.items() if name not in own}
        return own
