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
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1 if found else -1]
        raise RefusedError(f"{path} is not valid TOML: {error}", remedy(line)) from None
    except RecursionError:
        raise RefusedError(f"{path} is nested too deeply") from None


_SLIPS = {
    "\xa0": "a plain space in place of the no-break space on that line",
    r"[=:]\s*[\u2018\u201c\u201e]": "straight quotes in place of curly ones",
    r"^\s*```": "leave out the Markdown fence",
    r"^\s*(;|//)": "# to start a comment",
    r";\s*$": "leave out the semicolon",
    r"^\w[^=:]*$": "# before a title",
}


def remedy(line: str) -> str | None:
    """For a line that cannot be parsed, where that comes of pasting it, or of another format's habits."""
    return next((hint for slip, hint in _SLIPS.items() if re.search(slip, line)), None)


_ASSIGNMENT = re.compile(
    r"""[^\S\n]* (?: (?P<export>export[^\S\n]+)? (?P<name>[A-Za-z_][\w.-]*) [^\S\n]* = (?:
          [^\S\n]* "(?P<double>(?:[^"\\]|\\.)*)"
        | [^\S\n]* '(?P<single>[^']*)'
        | (?![^\S\n]*["']) (?P<bare>(?>(?:  # Atomic, since Python 3.11.2 gets *+ wrong here.
              [^\n\#;] | (?<!\s)\#
            | ; (?(export)(?![^\S\n]*(?:export\s|\n|\Z)|\s+\#))  # It may end an `export`, as in a shell.
          )*))
    ) )? [^\S\n]* (?: (?(name);|(?!)) | (?:\#[^\n]*)? (?:\n|\Z) )""",
    re.VERBOSE | re.DOTALL,
)


def read_env_file(path: Path) -> dict[str, str]:
    """NAME=VALUE lines, with `export`, quotes and comments as in a .env file. Nothing is expanded."""
    text, position, variables = read_text(path), 0, {}
    while position < len(text):
        if not (line := _ASSIGNMENT.match(text, position)):
            # The line itself is not shown: it may hold a password.
            number = text.count("\n", 0, position) + 1
            hint = remedy(text[position:].partition("\n")[0])
            raise RefusedError(f"line {number} of {path} is not NAME=VALUE, or has an unclosed quote", hint)
        position = line.end()
        if line["double"] is not None:
            variables[line["name"]] = re.sub(r'\\([n"\\$])', lambda m: m[1].replace("n", "\n"), line["double"])
        elif line["name"]:
            variables[line["name"]] = line["bare"].strip() if line["single"] is None else line["single"]
    return variables
