"""Which of a project's files go into its snapshot, and why."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nodeagent.client import git
from nodeagent.client.ignore import IgnoreFile
from nodeagent.errors import RefusedError
from nodeagent.model.units import format_size

MAX_FILES = 200_000
_ADVICE = "list what the job does not need in .nodeagentignore, and keep data on shared storage; or use --in-place"
_NEVER = {".git": "git's own", "__pycache__": "bytecode", ".venv": "a venv"}


@dataclass
class Selection:
    root: Path
    files: dict[str, int] = field(default_factory=dict)  # Sizes by relative path. Symlinks and empty folders too.
    forced: dict[str, str] = field(default_factory=dict)  # Why a file ships that the ignore files would leave out.
    skipped: dict[str, str] = field(default_factory=dict)  # Why a file, or a whole folder, does not ship.

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def require_within(self, limit: int) -> None:
        if self.size > limit:
            largest = ", ".join(f"{name} ({format_size(size)})" for name, size in _largest(self.files))
            over = f"the code is {format_size(self.size)}, over the fleet's limit of {format_size(limit)}"
            raise RefusedError(f"{over}; the largest parts are {largest}", _ADVICE)


def select(root: Path, wanted: Mapping[Path, str], left_out: Mapping[Path, str]) -> Selection:
    """`wanted` ships whatever the ignore files say, and `left_out` never does. Both give their reasons."""
    walk = _Walk(root, {str(path): why for path, why in left_out.items()})
    top = git.top(root) or root
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    try:
        walk.folder(str(root), [rules for folder in above for rules in _rules_in(str(folder), [".gitignore"])], None)
        for path, why in wanted.items():
            if not any(walk.never(str(folder)) for folder in path.parents if root in folder.parents):
                walk.force(str(path), why)
    except OSError as error:
        raise RefusedError(f"cannot read {error.filename}: {error.strerror}", _ADVICE) from None
    except RecursionError:
        raise RefusedError(f"the folders under {root} are nested too deeply", _ADVICE) from None
    return walk.selection


class _Walk:
    def __init__(self, root: Path, left_out: Mapping[str, str]) -> None:
        self.selection = Selection(root)
        self._prefix = os.path.join(root, "")
        self._left_out = left_out

    @cached_property
    def _tracked(self) -> set[str]:
        return git.tracked(self.selection.root)

    def folder(self, path: str, rules: list[IgnoreFile], ignored_by: IgnoreFile | None) -> None:
        with os.scandir(path) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        rules = rules + list(_rules_in(path, [name for name in (".gitignore", ".nodeagentignore") if name in names]))
        # Deeper files overrule those above them, and every .nodeagentignore overrules git.
        by_authority = sorted(rules, key=lambda each: (each.is_gits, -len(each.base)))
        if not entries and path.startswith(self._prefix):
            self._add(path, 0)
        for entry in entries:
            relative, is_folder = self._relative(entry.path), entry.is_dir(follow_symlinks=False)
            culprit = _ignored_by(by_authority, entry.path, is_folder, ignored_by)
            if why := self.never(entry.path):
                self.selection.skipped[relative] = why
            elif culprit and not (culprit.is_gits and relative in self._tracked):
                self.selection.skipped[relative] = os.path.relpath(culprit.path, self._prefix)
            elif is_folder:
                self.folder(entry.path, rules, culprit)
            elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                self._add(entry.path, entry.stat(follow_symlinks=False).st_size, "tracked by git" if culprit else None)
            else:
                self.selection.skipped[relative] = "not a regular file"

    def force(self, path: str, why: str) -> None:
        if self.never(path) or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            return  # What lies behind a symlink is not the project's: the link itself ships.
        self.selection.skipped.pop(self._relative(path), None)
        if os.path.isdir(path) and not os.path.islink(path):
            for name in sorted(os.listdir(path)):
                self.force(os.path.join(path, name), why)
        elif (os.path.isfile(path) or os.path.islink(path)) and self._relative(path) not in self.selection.files:
            self._add(path, os.lstat(path).st_size, why)

    def never(self, path: str) -> str | None:
        if os.access(f"{path}/pyvenv.cfg", os.F_OK) or os.access(f"{path}/conda-meta", os.F_OK):
            return "a venv"
        return self._left_out.get(path) or _NEVER.get(os.path.basename(path))

    def _add(self, path: str, size: int, forced: str | None = None) -> None:
        files = self.selection.files
        files[self._relative(path)] = size
        if forced:
            self.selection.forced[self._relative(path)] = forced
        if len(files) > MAX_FILES:
            most = ", ".join(f"{name} ({count:,})" for name, count in _largest(dict.fromkeys(files, 1)))
            raise RefusedError(f"the code has over {MAX_FILES:,} files; the most are in {most}", _ADVICE)

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._prefix)


def _rules_in(folder: str, names: Iterable[str]) -> Iterator[IgnoreFile]:
    return (IgnoreFile(Path(folder, name)) for name in names if Path(folder, name).is_file())


def _ignored_by(
    by_authority: list[IgnoreFile], path: str, is_folder: bool, inherited: IgnoreFile | None
) -> IgnoreFile | None:
    for rules in by_authority:
        if inherited and rules.is_gits:
            break  # As in git, no pattern brings a file back out of an ignored folder.
        if (verdict := rules.ignores(path, is_folder)) is not None:
            return rules if verdict else None
    return inherited


def _largest(amounts: Mapping[str, int]) -> list[tuple[str, int]]:
    totals: Counter[str] = Counter()
    for path, amount in amounts.items():
        totals["".join(path.partition("/")[:2])] += amount
    return totals.most_common(3)
