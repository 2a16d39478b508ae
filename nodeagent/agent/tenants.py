"""What a root agent keeps for the accounts that it runs jobs as.

    STATE/                  0711  root     all else in it is closed to others
      attempts/ID/          0711  root     the record, and the socket
        supervisor/         0700  account  the result
      owners/ID                   root     a link whose text names the attempt's account
      users/NAME/           0700  account  work/ and outputs/
    CACHE/users/NAME/       0700  account  venvs/, uv/, python/ and jobs/

Each folder of an account's lies in one of root's, so it cannot be swapped for a link. Root never goes further in.
"""

import os
import stat
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nodeagent.agent.accounts import Account, owner_of
from nodeagent.agent.assignment import NodeSettings
from nodeagent.errors import RefusedError
from nodeagent.statedir import sync_in_background
from nodeagent.venvs.settings import without_personal

_PASSABLE = 0o711


class Tenants:
    def __init__(self, node: NodeSettings) -> None:
        self._node = node
        self._state, self._cache = Path(node.state_dir), Path(node.cache_dir)
        self._owners = self._state / "owners"

    @property
    def in_use(self) -> bool:
        """Now or earlier: attempts keep their account when `run_as` is changed."""
        return self._owners.exists()

    def open_up(self) -> None:
        """Lets accounts through to their own folders, having closed everything that lies beside those."""
        for folder in reversed((self._cache, *self._cache.parents)):
            if not folder.exists():
                _make_passable(folder)
        _require_reachable(self._state.parent, "the agent's state", "another --state-dir, as under /var/lib")
        _require_reachable(self._cache.parent, "the agent's cache", "another `cache_dir`, as under /var/cache")
        for program in (sys.base_prefix, sys.prefix, os.path.dirname(__file__)):
            _require_reachable(Path(program), "nodeagent or its Python", "install both elsewhere, as under /opt")

        passable = [self._node.records, self._state / "users", self._cache / "users"]
        earlier_caches = [self._node.venv_cache, self._cache / "jobs", self._cache / "uv"]
        for path in (*self._state.iterdir(), *earlier_caches):
            if path.exists() and not (path in passable or self._cache.is_relative_to(path) or path.is_symlink()):
                path.chmod(path.stat().st_mode & stat.S_IRWXU)
        self._owners.mkdir(mode=0o700, exist_ok=True)
        for folder in (self._state.resolve(), self._cache.resolve(), *passable):
            _make_passable(folder)

    def admit(self, account: Account) -> NodeSettings:
        """Makes the account's folders, and returns the node as its jobs see it."""
        for parent in (self._state, self._cache):
            give(parent / "users" / account.name, account)
        return self.view(account.name, account)

    def view(self, name: str, account: Account) -> NodeSettings:
        cache = self._cache / "users" / name
        builds = {"UV_PYTHON_INSTALL_DIR": str(cache / "python"), **without_personal(self._node.build_settings)}
        return replace(
            self._node,
            tenant=name,
            cache_dir=str(cache),
            uv_cache=str(cache / "uv"),
            build_settings=builds | account.variables,
        )

    def names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self._state / "users"))
        return []

    def account(self, name: str) -> Account:
        return owner_of(self.folder(name))

    def folder(self, name: str) -> Path:
        return self._state / "users" / name

    def note_owner(self, attempt_id: str, name: str) -> None:
        """Kept for as long as outputs are. The accounts' own folders cannot say: anyone can name one for any id."""
        with suppress(FileExistsError):  # An earlier agent got this far, and no further.
            (self._owners / attempt_id).symlink_to(name)
        sync_in_background(self._owners)

    def owner(self, attempt_id: str) -> str | None:
        with suppress(OSError):
            return os.readlink(self._owners / attempt_id)
        return None


def give(folder: Path, account: Account) -> None:
    """Makes a folder, within one of root's, for the account alone."""
    folder.mkdir(mode=0o700, exist_ok=True)
    owner = folder.lstat().st_uid
    if owner == 0:
        os.chown(folder, account.uid, account.gid, follow_symlinks=False)
    elif owner != account.uid:
        message = f"{folder} belongs to uid {owner}, and {account.name} now has uid {account.uid}"
        raise RefusedError(message, hint="have an admin move that folder away, or change its owner")


def _make_passable(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != 0 or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise RefusedError(f"with `run_as`, {folder} must be a folder that only root can change", "chown and chmod it")
    folder.chmod(_PASSABLE)


def _require_reachable(path: Path, what: str, hint: str) -> None:
    for folder in (path, *path.parents, *path.resolve().parents):
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise RefusedError(f"with `run_as`, jobs must reach {what}, but other users cannot enter {folder}", hint)
