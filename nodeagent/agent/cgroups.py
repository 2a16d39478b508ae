"""An attempt's cgroup, as a root agent makes, limits, empties and removes it.

    nodeagent-attempt-ID.scope/
      supervisor/     and the builds. No limits, so that it lives to report an out-of-memory kill
      job/            the set-up script, the workers and Ray

With cgroup v2 that is one folder. With v1 there is one in each hierarchy. All of it stays root's, so no job can leave.
"""

import asyncio
import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nodeagent.agent.assignment import Assignment, NodeSettings
from nodeagent.agent.orphans import kill_all
from nodeagent.agent.supervisor.confinement import JOB, SUPERVISOR

log = logging.getLogger(__name__)

_MOUNT = Path("/sys/fs/cgroup")
_PERIOD = 100_000  # Microseconds over which a CPU quota is measured.
_SYSTEMD_PATIENCE = 30.0


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = 0  # 0 is no limit.
    millicpus: int = 0

    @classmethod
    def of(cls, assignment: Assignment) -> "Limits":
        """A simulated node's default shares are made up."""
        bundles, groups = assignment.launch.bundles, assignment.launch.spec.groups
        shapes = [groups[bundle.group].shape for bundle in bundles if groups[bundle.group].colocate is None]
        real = not assignment.node.simulated
        return cls(
            sum(bundle.memory_bytes for bundle in bundles)
            if real or all(shape.memory_bytes for shape in shapes)
            else 0,
            sum(bundle.millicpus for bundle in bundles) if real or all(shape.millicpus for shape in shapes) else 0,
        )


@dataclass(frozen=True)
class Cgroup:
    folders: tuple[str, ...] = ()  # With none, there is nothing to do.

    def limit(self, limits: Limits) -> list[str]:
        """Returns what cannot be limited, for lack of its controller."""
        for control in self._files("cgroup.subtree_control"):
            for controller in {"memory", "cpu"} & {*control.with_name("cgroup.controllers").read_text().split()}:
                control.write_text(f"+{controller}")
        lacking = []
        if memory := limits.memory_bytes:
            if not (self._set("memory.max", memory) or self._set("memory.limit_in_bytes", memory)):
                lacking.append("memory")
            self._set("memory.swap.max", 0)  # A job that swaps crawls on, holding its GPUs.
            self._set("memory.memsw.limit_in_bytes", memory)
            self._set("memory.oom.group", 1)  # A trainer whose data loader alone is killed may hang.
        if limits.millicpus:
            quota = max(limits.millicpus, 10) * _PERIOD // 1000
            if not (self._set("cpu.max", f"{quota} {_PERIOD}") or self._set("cpu.cfs_quota_us", quota)):
                lacking.append("CPU")
        return lacking

    async def kill(self, part: str, timeout: float) -> str | None:
        """Returns a sentence about the processes that outlive SIGKILL by `timeout`."""
        if not self._pids(part):
            return None
        for switch in self._files(f"{part}/cgroup.kill"):  # No fork outruns this, where the kernel has it.
            with suppress(OSError):
                switch.write_text("1")
        return await kill_all(lambda: self._members(part), timeout)

    async def remove(self, timeout: float) -> None:
        while await self.kill(JOB, max(timeout, 1.0)):  # Until then, the supervisor keeps the GPUs locked.
            pass
        await self.kill(SUPERVISOR, timeout)
        for folder in map(Path, self.folders):
            # systemd removes a scope by itself, once it has seen that it is empty.
            for each in () if folder.suffix == ".scope" else (folder / JOB, folder / SUPERVISOR, folder):
                with suppress(OSError):
                    each.rmdir()

    def _members(self, part: str) -> dict[psutil.Process, str]:
        found = {}
        for pid in self._pids(part):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                found[process] = process.name()
        still = self._pids(part)  # A pid may have gone to a stranger before we looked at it.
        return {process: name for process, name in found.items() if process.pid in still}

    def _pids(self, part: str) -> set[int]:
        pids: set[int] = set()
        for file in self._files(f"{part}/cgroup.procs"):
            with suppress(OSError):
                pids.update(map(int, file.read_text().split()))
        return pids - {0}  # Those of another pid namespace.

    def _set(self, name: str, value: object) -> bool:
        files = self._files(f"{JOB}/{name}")
        try:
            for file in files:
                file.write_text(str(value))
        except OSError:  # Version 1 refuses a quota above the parent's.
            return False
        return bool(files)

    def _files(self, name: str) -> list[Path]:
        return [file for folder in self.folders if (file := Path(folder, name)).exists()]


class Cgroups:
    """Makes them in systemd's scopes, or below folders that an admin has set aside, or not at all."""

    def __init__(self, node: NodeSettings) -> None:
        is_root, named = os.geteuid() == 0, os.environ.get("NODEAGENT_CGROUPS", "")
        self._parents = [Path(each) for each in named.split(os.pathsep) if each and is_root and node.run_as]
        self._scopes = is_root and _is_system_service()
        self._holders: dict[str, subprocess.Popen[bytes]] = {}
        self._complaints: set[str] = set()

    async def create(self, assignment: Assignment) -> Cgroup:
        """A job is better run without one than not at all."""
        if not (self._parents or self._scopes):
            return Cgroup()
        make = self._below_parents if self._parents else self._in_scope
        try:
            async with asyncio.timeout(_SYSTEMD_PATIENCE):
                cgroup = await asyncio.to_thread(make, assignment.attempt_id)
        except OSError as error:
            self.let_go(assignment.attempt_id)
            self._complain(f"attempts run without a cgroup: {str(error) or 'systemd does not answer'}")
            return Cgroup()
        try:
            for what in cgroup.limit(Limits.of(assignment)):
                self._complain(f"jobs' {what} is not limited: their cgroups lack that controller")
        except OSError as error:
            self._complain(f"jobs are not limited: {error}")
        return cgroup

    def let_go(self, attempt_id: str) -> None:
        """Once the supervisor is in its scope, or never will be."""
        if holder := self._holders.pop(attempt_id, None):
            holder.kill()
            asyncio.get_running_loop().run_in_executor(None, holder.communicate)

    def _below_parents(self, attempt_id: str) -> Cgroup:
        return _divide([parent / f"nodeagent-attempt-{attempt_id}" for parent in self._parents])

    def _in_scope(self, attempt_id: str) -> Cgroup:
        """A scope cannot be empty, so a `cat` holds it until the supervisor has come. It echoes once it is inside.

        As root, systemd-run needs no D-Bus daemon. `Delegate` leaves what is below the scope to us.
        """
        unit = f"nodeagent-attempt-{attempt_id}.scope"
        flags = ["--scope", "--quiet", "--collect", f"--unit={unit}", f"--description=nodeagent attempt {attempt_id}"]
        holder = self._holders[attempt_id] = subprocess.Popen(
            ["systemd-run", *flags, "--property=Delegate=yes", "--property=TasksMax=infinity", "cat"],
            env={"PATH": os.defpath},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert holder.stdin and holder.stdout
        holder.stdin.write(b"\n")
        if (said := holder.stdout.readline()) != b"\n":
            raise OSError(f"systemd-run said: {said.decode(errors='replace').strip()}")
        cgroup = _divide([folder for folder in _cgroups_of(holder.pid) if folder.name == unit])
        for folder in cgroup.folders:  # Version 2 allows no process beside cgroups that have controllers.
            Path(folder, SUPERVISOR, "cgroup.procs").write_text(str(holder.pid))
        return cgroup

    def _complain(self, sentence: str) -> None:
        if sentence not in self._complaints:
            self._complaints.add(sentence)
            log.warning("%s", sentence)


def _divide(folders: list[Path]) -> Cgroup:
    for folder in folders:
        if not (folder.parent / "cgroup.procs").exists():
            raise OSError(f"{folder.parent} is not a cgroup")
        for each in (folder, folder / SUPERVISOR, folder / JOB):
            with suppress(FileExistsError):
                each.mkdir()
                each.chmod(0o755)  # Whatever our umask: the supervisor, and Ray, read the limits.
    return Cgroup(tuple(map(str, folders)))


def _cgroups_of(pid: int) -> Iterator[Path]:
    """In the hierarchies by which systemd tracks processes, and in those that limit memory and CPU."""
    unified = "" if (_MOUNT / "cgroup.controllers").exists() else "unified"
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        folder = _MOUNT / (controllers.removeprefix("name=") or unified) / path.lstrip("/")
        if {"", "name=systemd", "memory", "cpu"} & {*controllers.split(",")} and folder.is_dir():
            yield folder


def _is_system_service() -> bool:
    """Started by systemd itself, and not by a shell or a CI runner that has inherited the variable."""
    started = os.getppid() == 1 or os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    return started and "INVOCATION_ID" in os.environ and os.path.isdir("/run/systemd/system")
