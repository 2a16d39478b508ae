"""The README and the pages of docs/, taken apart."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile

from tests.support.wheels import REPO

PAGES = {path.name: path for path in [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]}
SHELL = ("sh", "console")

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str  # Empty for what a command prints.
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def typed(self):
        """The text, less what a console block shows as output."""
        return "".join(re.findall(r"^\$ (.*\n)", self.text, re.MULTILINE)) if self.language == "console" else self.text


def blocks(page):
    text = PAGES[page].read_text()
    return [Block(page, text.count("\n", 0, each.start()) + 1, *each.groups()) for each in _FENCED.finditer(text)]


def prose(path):
    return _FENCED.sub("", path.read_text())


def code_spans(text):
    return [" ".join(span.replace("\\|", "|").split()) for span in re.findall(r"`([^`]+)`", text)]


def links(path):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(path)))


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def section(page, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", prose(PAGES[page]), re.MULTILINE | re.DOTALL)[1]


def nodeagent_commands(script):
    """The arguments of each, also under `sudo`, in `$(...)` and after the name of the Docker image."""
    for line in script.replace("\\\n", " ").splitlines():
        for rest in re.findall(r"(?:^|[ (]|bin/)nodeagent +(?=([a-z].*))", line):
            words = shlex.shlex(rest, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(takewhile(lambda word: word.strip("();<>|&"), words))


BLOCKS = [block for page in PAGES for block in blocks(page)]
