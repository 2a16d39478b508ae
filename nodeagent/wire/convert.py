"""The one place where the model meets protobuf. A dataclass and its message have fields of the same names."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast, get_args

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from nodeagent.model.codec import field_types

M = TypeVar("M", bound=Message)
T = TypeVar("T")
_Convert = Callable[[Any], Any]


def to_wire(kind: type[M], value: object) -> M:
    return kind(**_encoder(kind.DESCRIPTOR)(value))


def from_wire(kind: type[T], message: Message, **known: object) -> T:
    """Raises ValueError for an enum value that is unset, or unknown to this release. `known` fields are not read."""
    return cast(T, _decoder(message.DESCRIPTOR, cast(Any, kind))(message, **known))


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def to_bytes(text: str) -> bytes:
    """Whatever Linux handed to Python, valid UTF-8 or not."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


@cache
def _encoder(descriptor: Any) -> _Convert:
    """Descriptors are slow to ask, so each message's conversions are worked out once."""
    fields = [(field.name, _field_encoder(field)) for field in descriptor.fields]
    return lambda value: {name: encode(found) for name, encode in fields if (found := getattr(value, name)) is not None}


def _field_encoder(field: Any) -> _Convert:
    if _is_map(field):
        return _each_value(_item_encoder(_map_value(field)))
    return _each(_item_encoder(field)) if field.is_repeated else _item_encoder(field)


def _item_encoder(field: Any) -> _Convert:
    match field.type:
        case FieldDescriptor.TYPE_MESSAGE:
            return _encoder(field.message_type)
        case FieldDescriptor.TYPE_ENUM:
            prefix = _enum_prefix(field)
            return lambda member: prefix + member.name
        case FieldDescriptor.TYPE_BYTES:
            return lambda value: to_bytes(value) if isinstance(value, str) else value
        case FieldDescriptor.TYPE_STRING:  # A message may quote a path that is not UTF-8.
            return lambda text: text if text.isascii() else text.encode(errors="backslashreplace").decode()
    return _unchanged


@cache
def _decoder(descriptor: Any, kind: Any) -> Callable[..., Any]:
    fields = [(descriptor.fields_by_name[name], hint) for name, hint in field_types(kind).items()]
    steps = [(field.name, field.has_presence, _field_decoder(field, hint)) for field, hint in fields]
    # For those that may be unset, and have no default to take.
    unset: dict[str, object] = {
        f.name: None for f, _ in fields if f.has_presence and not (f.message_type or hasattr(kind, f.name))
    }

    def decode(message: Message, /, **known: object) -> Any:
        values = unset | known
        for name, may_be_unset, convert in steps:
            if name not in known and (not may_be_unset or message.HasField(name)):
                values[name] = convert(getattr(message, name))
        return kind(**values)

    return decode


def _field_decoder(field: Any, hint: Any) -> _Convert:
    if _is_map(field):
        return _each_value(_item_decoder(_map_value(field), get_args(hint)[1]))
    return _each(_item_decoder(field, get_args(hint)[0])) if field.is_repeated else _item_decoder(field, hint)


def _item_decoder(field: Any, hint: Any) -> _Convert:
    match field.type:
        case FieldDescriptor.TYPE_MESSAGE:
            return _decoder(field.message_type, hint)
        case FieldDescriptor.TYPE_ENUM:
            return _enum_decoder(field, hint)
        case FieldDescriptor.TYPE_BYTES if hint is str:
            return from_bytes
    return _unchanged


def _enum_decoder(field: Any, kind: Any) -> _Convert:
    names = {each.number: each.name.removeprefix(_enum_prefix(field)) for each in field.enum_type.values if each.number}

    def decode(number: int) -> Any:
        if number not in names:
            raise ValueError(f"{field.full_name} cannot be {number}")
        return kind[names[number]]

    return decode


def _each(convert: _Convert) -> _Convert:
    return tuple if convert is _unchanged else lambda items: tuple(map(convert, items))


def _each_value(convert: _Convert) -> _Convert:
    return lambda mapping: {key: convert(item) for key, item in mapping.items()}


def _unchanged(value: Any) -> Any:
    return value


def _enum_prefix(field: Any) -> str:
    return cast(str, field.enum_type.values_by_number[0].name.removesuffix("UNSPECIFIED"))


def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _map_value(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]
