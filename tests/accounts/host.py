"""A local fleet whose agent is root, in a mount namespace that has accounts of its own."""

import shlex
import stat
import subprocess
import sys
from pathlib import Path

import nodeagent
from nodeagent.statedir import StateDir
from tests.support import packages
from tests.support.shell import Shell

UIDS = {"alice": 61001, "bob": 61002, "trainer": 611, "toor": 0}
TEAM = 61100  # A group of alice's.


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.admin = Shell(folder / "home", folder / "admin")
        self.state = folder / "home/state/local/agents/sim-0"
        self.cache = folder / "home/cache/simulated/sim-0"
        self.outputs = folder / "outputs"
        self._shells = {}
        for each in (self.state, self.outputs, folder / "locks"):
            each.mkdir(parents=True)
        self.outputs.chmod(0o1777)
        packages.wheel(folder / "links", "dep", "1.0")
        self.admin.env |= {"UV_FIND_LINKS": str(folder / "links"), "NODEAGENT_LOCK_DIR": str(folder / "locks")}
        self._prefix = ["unshare", "--mount", "sh", "-ec", "\n".join([*self._mounts(), 'exec "$@"']), "host"]

    def up(self, run_as, **options):
        """Starts whichever daemon is missing, and returns their pids."""
        agent = f'run_as = "{run_as}"\nlabels = {{ rack = "r7" }}\nkill_timeout = "1s"' if run_as else ""
        self.admin.configure(f'[coordinator]\noutput_root = "{self.outputs}"\n[agent]\n{agent}\n')
        inside = Shell(self.admin.home, self.admin.cwd)
        inside.env, inside.program = self.admin.env, [*self._prefix, *inside.program]
        self.pids = inside.up("--simulate", "1x4", **options)
        return self.pids

    def user(self, name):
        """A shell that holds a member's token."""
        if name not in self._shells:
            shell = self._shells[name] = Shell(self.folder / "shells" / name, self.folder / "projects" / name)
            with self.admin.client() as client:
                token = client.create_token("member", user=name).token
            address = StateDir(self.admin.home / "state/local/coordinator").endpoints().grpc
            shell.env = self.admin.env | {"NODEAGENT_TOKEN": token, "NODEAGENT_COORDINATOR": address}
            shell.env["NODEAGENT_HOME"] = str(shell.home)
        return self._shells[name]

    def can(self, name, *command):
        """Whether the command succeeds for that account."""
        uid = UIDS[name]
        return subprocess.run(command, user=uid, group=uid, extra_groups=[], capture_output=True).returncode == 0

    def close(self):
        for shell in self._shells.values():
            shell.close()
        self.admin("local", "down")

    def _mounts(self):
        people = "".join(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n" for name, uid in UIDS.items())
        files = {
            "passwd": "root:x:0:0::/root:/bin/sh\n" + people,
            "group": f"root:x:0:\nteam:x:{TEAM}:alice\n",
            "login.defs": "UID_MIN 1000\nUMASK 027\n",
        }
        packages.write(self.folder / "etc", files)
        yield from (_command("mount", "--bind", self.folder / "etc" / name, f"/etc/{name}") for name in files)
        # A Python in root's home: others get a stand-in for that folder, which holds nothing else.
        needed = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(nodeagent.__file__).parents[1])}
        closed = {path: next(filter(_is_closed, reversed(path.parents)), None) for path in sorted(needed)}
        for number, top in enumerate(set(closed.values()) - {None}):
            stand_in = self.folder / f"stand-in-{number}"
            for path in (path for path in closed if closed[path] == top):
                (stand_in / path.relative_to(top)).mkdir(parents=True, exist_ok=True)
                yield _command("mount", "--bind", path, stand_in / path.relative_to(top))
            yield _command("mount", "--rbind", stand_in, top)


def _is_closed(folder):
    return not folder.stat().st_mode & stat.S_IXOTH


def _command(*words):
    return shlex.join(map(str, words))
