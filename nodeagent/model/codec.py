"""Frozen dataclasses to and from JSON, for the database, the agent's files and the pipes between processes.

A missing field takes its default and an unknown one is ignored, so a new field with a default needs no migration.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

T = TypeVar("T")
_Builder = Callable[[Any], Any]


def dumps(value: object) -> str:
    return _encoder.encode(value)


def loads(kind: type[T], text: str | bytes) -> T:
    return cast(T, builder(cast(Any, kind))(json.loads(text)))


@cache
def field_types(kind: Any) -> dict[str, Any]:
    """Each field's type, with `X | None` reduced to X."""
    return {field.name: _without_none(field.type) for field in dataclasses.fields(kind)}


@cache
def builder(kind: Any) -> _Builder:
    """What makes a `kind` from parsed JSON. Types are looked into once, here, and not for every value."""
    if get_origin(kind) is tuple:
        return partial(_tuple, builder(get_args(kind)[0]))
    if get_origin(kind) in (dict, Mapping):
        return partial(_mapping, builder(get_args(kind)[1]))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return partial(_instance, kind, {name: builder(hint) for name, hint in field_types(kind).items()})
    return kind if isinstance(kind, type) and issubclass(kind, Enum) else lambda data: data


def _tuple(item: _Builder, data: list[Any]) -> tuple[Any, ...]:
    return tuple(map(item, data))


def _mapping(item: _Builder, data: dict[str, Any]) -> dict[str, Any]:
    return {key: item(each) for key, each in data.items()}


def _instance(kind: type, fields: Mapping[str, _Builder], data: dict[str, Any]) -> Any:
    found = ((name, build, data[name]) for name, build in fields.items() if name in data)
    return kind(**{name: None if value is None else build(value) for name, build, value in found})


def _without_none(kind: Any) -> Any:
    return next(arg for arg in get_args(kind) if arg is not NoneType) if isinstance(kind, UnionType) else kind


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return {name: getattr(value, name) for name in field_types(value.__class__)}


_encoder = json.JSONEncoder(default=_fields, separators=(",", ":"))
