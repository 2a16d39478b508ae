"""Test hosts: Debian with real systemd, each booted in namespaces of its own, on an overlay of one shared root."""

import os
import shlex
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.shell import finish
from tests.support.waiting import until

# In a mount namespace, so that nothing stays mounted, and nspawn leaves nothing in the real /run.
_BOOT = """
for cgroup in {cgroups}; do echo $$ > $cgroup/cgroup.procs; done
mount -t tmpfs tmpfs /run
mount -t overlay overlay -o lowerdir={debian},upperdir=changes,workdir=work root
exec systemd-nspawn --directory root --boot --register=no --keep-unit --console=passive --private-network \\
    --link-journal=no --resolv-conf=off --timezone=off {flags}
"""


class Machine:
    def __init__(self, name, init):
        self.name, self._init = name, init

    @property
    def network(self):
        """Put before a command of the real host, this runs it in the machine's network."""
        return ["nsenter", f"--target={self._init}", "--net"]

    def path(self, inside):
        return Path(f"/proc/{self._init}/root{inside}")

    def start(self, script, user="root"):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--reset-env"]
        command = ["nsenter", f"--target={self._init}", "--all", *become, "bash", "-euc", f"cd; {script}"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, start_new_session=True, **pipes)

    def __call__(self, script, user="root", code=0):
        """Runs a shell script in the user's home, and checks its exit code."""
        return finish(self.start(script, user), code)

    def wire_to(self, other, address, other_address):
        ends = ["eth0", "netns", str(self._init), "type", "veth", "peer", "eth0", "netns", str(other._init)]
        subprocess.run(["ip", "link", "add", *ends], check=True)
        for machine, own in ((self, address), (other, other_address)):
            commands = f"address add {own}/24 dev eth0\nlink set eth0 up\n"
            subprocess.run([*machine.network, "ip", "-batch", "-"], input=commands, text=True, check=True)

    @contextmanager
    def dropping(self, port):
        """Meanwhile, packets for this port of the machine vanish."""
        rules = f"table inet cut {{ chain in {{ type filter hook input priority 0; tcp dport {port} drop; }}; }}"
        subprocess.run([*self.network, "nft", rules], check=True)
        try:
            yield
        finally:
            subprocess.run([*self.network, "nft", "delete table inet cut"], check=True)


@contextmanager
def booted(name, debian, folder, shared):
    """`shared` maps folders of the machine to those of the real host that are seen there, read-only."""
    for part in ("changes", "work", "root"):
        (folder / part).mkdir(parents=True)
    (folder / "changes/etc").mkdir()
    (folder / "changes/etc/hostname").write_text(f"{name}\n")
    (folder / "changes/etc/hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
    flags = [f"--machine={name}", *(f"--bind-ro={outside}:{inside}" for inside, outside in shared.items())]
    with ExitStack() as stack:
        leaf = f"test-host-{os.urandom(4).hex()}"
        cgroups = [stack.enter_context(_cgroup(parent / leaf)) for parent in _own_cgroups()]
        script = _BOOT.format(cgroups=shlex.join(cgroups), debian=shlex.quote(str(debian)), flags=shlex.join(flags))
        log = stack.enter_context((folder / "boot.log").open("w"))
        command = ["unshare", "--mount", "sh", "-euc", script]
        nspawn = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stack.callback(_pull_the_plug, nspawn)

        def init():
            assert nspawn.poll() is None, (folder / "boot.log").read_text()
            return next((child.pid for child in _children(nspawn) if _is_systemd(child)), None)

        machine = Machine(name, until(init))
        until(machine.path("/run/systemd/private").exists)
        machine("systemctl is-system-running --wait || true")
        yield machine


def _children(process):
    return psutil.Process(process.pid).children()


def _is_systemd(process):
    try:
        return process.name() == "systemd"
    except psutil.NoSuchProcess:
        return False


def _pull_the_plug(nspawn):
    if nspawn.poll() is None:
        for child in _children(nspawn):
            child.send_signal(signal.SIGKILL)  # Everything in a pid namespace ends with its first process.
    nspawn.wait()


def _own_cgroups():
    """This process's, in each hierarchy in which systemd keeps track of services."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if Path("/sys/fs/cgroup/cgroup.controllers").exists():
        return [Path(f"/sys/fs/cgroup{own['']}")]
    mounts = {"name=systemd": "/sys/fs/cgroup/systemd", "": "/sys/fs/cgroup/unified"}
    return [Path(mount + own[key]) for key, mount in mounts.items() if os.path.ismount(mount)]


@contextmanager
def _cgroup(path):
    """Two systemds in one cgroup would take each other's services for their own."""
    path.mkdir()
    try:
        yield str(path)
    finally:
        for folder, _, _ in os.walk(path, topdown=False):
            os.rmdir(folder)
