"""The one place where the model meets protobuf. A dataclass and its message have fields of the same names."""

from enum import Enum
from typing import Any, TypeVar, cast, get_args

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from nodeagent.model.codec import field_types

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def to_wire(kind: type[M], value: object) -> M:
    return kind(**_encode_message(kind.DESCRIPTOR, value))


def from_wire(kind: type[T], message: Message) -> T:
    """Raises ValueError for an enum value that is unset, or unknown to this release."""
    values: dict[str, Any] = {}
    for name, hint in field_types(kind).items():
        field, found = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
        if _is_map(field):
            values[name] = {key: _decode(_map_value(field), get_args(hint)[1], item) for key, item in found.items()}
        elif field.is_repeated:
            values[name] = tuple(_decode(field, get_args(hint)[0], item) for item in found)
        elif not field.has_presence or message.HasField(name):
            values[name] = _decode(field, hint, found)
        elif field.message_type is None and not hasattr(kind, name):  # Unset, and with no default to take.
            values[name] = None
    return kind(**values)


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def to_bytes(text: str) -> bytes:
    """Whatever Linux handed to Python, valid UTF-8 or not."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def _encode_message(descriptor: Any, value: object) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in descriptor.fields:
        if (found := getattr(value, field.name)) is None:
            continue
        if _is_map(field):
            values[field.name] = {key: _encode(_map_value(field), item) for key, item in found.items()}
        elif field.is_repeated:
            values[field.name] = [_encode(field, item) for item in found]
        else:
            values[field.name] = _encode(field, found)
    return values


def _encode(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return _encode_message(field.message_type, value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        return _enum_prefix(field) + cast(Enum, value).name
    if field.type == FieldDescriptor.TYPE_BYTES and isinstance(value, str):
        return to_bytes(value)
    if field.type == FieldDescriptor.TYPE_STRING:
        return value.encode(errors="backslashreplace").decode()  # A message may quote a path that is not UTF-8.
    return value


def _decode(field: Any, hint: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return from_wire(hint, value)
    if field.type == FieldDescriptor.TYPE_ENUM:
        if value == 0 or value not in field.enum_type.values_by_number:
            raise ValueError(f"{field.full_name} cannot be {value}")
        return hint[field.enum_type.values_by_number[value].name.removeprefix(_enum_prefix(field))]
    if field.type == FieldDescriptor.TYPE_BYTES and hint is str:
        return from_bytes(value)
    return value


def _enum_prefix(field: Any) -> str:
    return cast(str, field.enum_type.values_by_number[0].name.removesuffix("UNSPECIFIED"))


def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _map_value(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]
