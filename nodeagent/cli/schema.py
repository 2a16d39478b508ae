"""The JSON Schema of job files, made from the job flags' readers and help."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from nodeagent.cli.flags import HELP
from nodeagent.client.job_file import GROUP_NAME, SWITCHES, VERSION
from nodeagent.model import tables
from nodeagent.model.options import PER_GROUP, READERS
from nodeagent.model.spec import MAX_GROUPS

Schema = dict[str, Any]

# An editor takes 3.12 for a number and `no` for a boolean, where we keep what was typed.
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_SWITCH: Schema = {"enum": [True, False, *SWITCHES]}
_TEXTS: Schema = {"type": [*_TEXT["type"], "array"], "items": _TEXT}
_VALUES: Mapping[tables.Reader, Schema] = {
    tables.switch: _SWITCH,
    tables.texts: _TEXTS,
    tables.cpu_count: {"type": "number", "exclusiveMinimum": 0},
    tables.duration: {"type": ["string", "number"]},
    tables.size: {"type": "string"},
    tables.variables: {
        "type": ["object", "array", "string"],
        "additionalProperties": {"type": [*_TEXT["type"], "null"]},
        "items": {"type": "string", "pattern": "="},
        "pattern": "=",
    },
}


def job_schema() -> Schema:
    settings = {name: _described(HELP[name.replace("_", "-")], _value(reader)) for name, reader in READERS.items()}
    settings["command"] = _described("A list of arguments, or a line of shell.", _TEXTS)
    group = _mapping(
        [name for name in settings if name in {*PER_GROUP, "command"}],
        service=_described("Stop this group once those that are not services have finished.", _SWITCH),
        colocate=_described("Share the bundles of the group with this name.", {"type": "string"}),
    )
    groups = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": MAX_GROUPS,
        "propertyNames": {"pattern": f"^{GROUP_NAME}$"},
        "additionalProperties": group,
    }
    job = _mapping(
        settings,
        version=_described("The version of this format.", {"const": VERSION}),
        groups=_described("Worker groups by name, which start and stop as one gang.", groups),
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nodeagent job",
        **job,
        "definitions": settings,
    }


def _value(reader: tables.Reader) -> Schema:
    if isinstance(reader, partial):
        least, most = reader.args
        return {"type": "integer", "minimum": least, "maximum": most}
    return _VALUES.get(reader, _TEXT)


def _mapping(shared: Iterable[str], **own: Schema) -> Schema:
    spelt = {key: {"$ref": f"#/definitions/{name}"} for name in shared for key in (name, name.replace("_", "-"))}
    return {
        "type": "object",
        "properties": own | spelt,
        "patternProperties": {"^x[-_]": {}, "^<<$": {}},
        "additionalProperties": False,
    }


def _described(description: str, schema: Schema) -> Schema:
    return {"description": " ".join(description.split()), **schema}
