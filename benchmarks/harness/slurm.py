"""Slurm as a peer: two nodes of four slots on this host, tuned for short jobs."""

import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

from benchmarks.harness.bench import Missing, run
from tests.support.waiting import until

_CONFIG = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=n0 NodeHostname={host} NodeAddr=127.0.0.1 Port=17000 CPUs=4
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=4
PartitionName=all Nodes=n0,n1 Default=YES State=UP
"""


class Slurm:
    """It starts at its first command, and ends with the namespace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "slurm"
        self._env = {**os.environ, "SLURM_CONF": str(self._folder / "slurm.conf")}

    def __call__(self, *command: object) -> str:
        return run(*command, env=self._env, cwd=self._folder)

    def await_idle(self) -> None:
        """Call this before each turn: a job's slots are free only some time after its command has returned."""
        if not self._folder.exists():
            self._start()
        until(lambda: self("sinfo", "--noheader", "--format=%t %D").split() == ["idle", "2"])

    def _start(self) -> None:
        if absent := [each for each in ("munged", "slurmctld", "slurmd", "srun") if not shutil.which(each)]:
            raise Missing(f"{', '.join(absent)}; on Debian, install slurmctld, slurmd, slurm-client and munge")
        folder = self._folder
        (folder / "state").mkdir(parents=True)
        names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(_CONFIG.format(**names))
        (folder / "munge.key").write_bytes(os.urandom(128))
        # Without an address beyond loopback, Slurm cannot even resolve 127.0.0.1. Both ends are in our namespace.
        run("ip", "link", "add", "slurm0", "type", "veth", "peer", "name", "slurm1")
        run("ip", "address", "add", "192.0.2.1/32", "dev", "slurm0")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        self("munged", "--force", f"--socket={folder}/munge.socket", *files)
        for daemon in (["slurmctld"], ["slurmd", "-N", "n0"], ["slurmd", "-N", "n1"]):
            subprocess.Popen([*daemon, "-D"], env=self._env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
