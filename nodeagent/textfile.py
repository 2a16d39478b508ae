"""Reads the files that people write, as they really save them."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from nodeagent.errors import RefusedError

MAX_BYTES = 1024 * 1024


def read_text(path: Path, max_mib: int = MAX_BYTES >> 20) -> str:
    """The text with any BOM dropped and LF line ends. Bytes that are not UTF-8 are kept as they are."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_mib * 2**20 + 1)
        if len(raw) > max_mib * 2**20:
            raise RefusedError(f"{path} is over the limit of {max_mib} MiB")
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = raw.decode("utf-16")
        else:
            text = raw.decode("utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise RefusedError(f"cannot read {path}: {error}") from None
    if "\0" in text:
        raise RefusedError(f"{path} is not a text file", hint="save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise RefusedError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise RefusedError(f"{path} is nested too deeply") from None


_ASSIGNMENT = re.compile(
    r"""[^\S\n]* (?: (?:export[^\S\n]+)? (?P<name>[A-Za-z_][\w.-]*) [^\S\n]* = (?:
          [^\S\n]* "(?P<double>(?:[^"\\]|\\.)*)"
        | [^\S\n]* '(?P<single>[^']*)'
        | (?![^\S\n]*["']) (?P<bare>(?:[^\n\#]|(?<!\s)\#)*)
    ) )? [^\S\n]* (?:\#[^\n]*)? (?:\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)


def read_env_file(path: Path) -> dict[str, str]:
    """NAME=VALUE lines, with `export`, quotes and comments as in a .env file. Nothing is expanded."""
    text, position, variables = read_text(path), 0, {}
    while position < len(text):
        if not (line := _ASSIGNMENT.match(text, position)):
            # The line itself is not shown: it may hold a password.
            number = text.count("\n", 0, position) + 1
            raise RefusedError(f"line {number} of {path} is not NAME=VALUE, or has an unclosed quote")
        position = line.end()
        if line["double"] is not None:
            variables[line["name"]] = re.sub(r'\\([n"\\$])', lambda m: m[1].replace("n", "\n"), line["double"])
        elif line["name"]:
            variables[line["name"]] = line["bare"].strip() if line["single"] is None else line["single"]
    return variables
