"""The Unix accounts that jobs run as: which one a job gets, and how a child of the agent becomes it."""

import os
import pwd
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import RefusedError

SUBMITTER = "submitter"

_NOBODY = 65534
_FOLDER_NAME = re.compile(r"[^./\0][^/\0]*")


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    home: str = "/"
    shell: str = "/bin/bash"

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}

    def become(self) -> None:
        """For good. The kernel then keeps the account's other processes from tracing this one, or reading it."""
        os.initgroups(self.name, self.gid)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)
        os.umask(_login_default("UMASK", 0o022, base=8))
        os.environ.update(self.variables, SHELL=self.shell)


def switches(run_as: str | None) -> bool:
    """Whether jobs run as someone other than the agent. Refuses a setting that this agent cannot honour."""
    if run_as is None:
        return False
    account = None if run_as == SUBMITTER else _look_up(run_as)
    if account and account.uid == 0:
        raise RefusedError(f'run_as = "{run_as}" would run jobs as root', hint='"submitter", or a service account')
    if os.geteuid() != 0 and not (account and account.uid == os.geteuid()):
        raise RefusedError(f'run_as = "{run_as}" needs an agent that is root', hint="sudo, or no `run_as` in [agent]")
    return os.geteuid() == 0


def account_for(run_as: str, user: str) -> Account:
    """The one that `user`'s jobs run as. It may ask a directory server, and so block."""
    name = user if run_as == SUBMITTER else run_as
    account = _look_up(name)
    if account is None:
        hint = f"have an admin create it on every node (useradd {name}), or change `run_as` in [agent]"
        raise RefusedError(f"there is no Unix account {name!r} to run the job as", hint)
    is_system = account.uid < _login_default("UID_MIN", 1000) or account.uid == _NOBODY
    if account.uid == 0 or (run_as == SUBMITTER and is_system):
        kind = "a system account" if account.uid else "root"
        hint = "log in with a token for an ordinary account: nodeagent token create --user NAME"
        raise RefusedError(f"jobs never run as {kind}, and {name!r} has uid {account.uid}", hint)
    return account


def owner_of(folder: Path) -> Account:
    """Of a folder that is named for its account. The files of an account that has been removed still have an owner."""
    found, account = folder.lstat(), _look_up(folder.name)
    uid = found.st_uid or _NOBODY
    return account if account and account.uid == uid else Account(str(uid), uid, _NOBODY)


def _look_up(name: str) -> Account | None:
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    if not _FOLDER_NAME.fullmatch(entry.pw_name):
        return None
    # Programs start $SHELL to run commands, which a service account's refuses.
    shell = "/bin/bash" if os.path.basename(entry.pw_shell) in ("", "nologin", "false") else entry.pw_shell
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, shell)


def _login_default(name: str, default: int, base: int = 10) -> int:
    with suppress(OSError, ValueError):
        if found := re.search(rf"^\s*{name}\s+(\d+)", Path("/etc/login.defs").read_text(), re.MULTILINE):
            return int(found[1], base)
    return default
