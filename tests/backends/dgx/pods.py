"""The stand-in's cluster: it runs each pod's command as a container would, on this machine.

A pod has its own hostname, loopback address, temporary folders and process ids, and sees its claims at their mount
paths. The pods of a workload share a network namespace that nothing else is in.
"""

import ctypes
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import psutil

from tests.support.ray_cluster import NO_PRESTART_ENV

CLONE_NEWNET = 0x40000000
CONTAINER = ["unshare", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
SHARED_HOST_ENV = {
    **NO_PRESTART_ENV,
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "300000000",
}


def expand(text, env):
    """What Kubernetes does to commands, arguments and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def enter_new_network():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0, "cannot make a network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


class Image:
    """What every container starts from: `python`'s folder first on PATH, and the tests' offline uv."""

    def __init__(self, folder, python):
        self.folder = folder
        kept = {name: value for name, value in os.environ.items() if name.startswith(("UV_", "HOME", "LANG"))}
        path = f"{Path(python).parent}:{Path(python).resolve().parent}:/usr/local/bin:/usr/bin:/bin"  # uv skips a venv.
        self.env = {**kept, **SHARED_HOST_ENV, "PATH": path}

    def claim(self, name):
        return self.folder / "claims" / name


class Pod:
    def __init__(self, name, address, spec, image, env):
        self.name, self.address, self.id = name, address, str(uuid.uuid4())
        self.root = image.folder / "pods" / self.id
        (self.root / "tmp").mkdir(parents=True)
        # No mount over /tmp: uv could not link from its cache across that, and would copy and compile for minutes.
        env = {**image.env, **env, "HOSTNAME": name, "TMPDIR": "/dev/shm/tmp", "RAY_TMPDIR": "/dev/shm"}
        for variable in spec.get("environmentVariables", []):
            if "podFieldRef" in variable:
                env[variable["name"]] = {"status.podIP": address}[variable["podFieldRef"]["path"]]
            else:
                env[variable["name"]] = expand(variable["value"], env)
        command = [expand(word, env) for word in shlex.split(f"{spec['command']} {spec.get('args', '')}")]
        steps = [["hostname", name], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        steps.append(["ln", "-s", f"{self.root}/tmp", "/dev/shm/tmp"])  # Short enough for the sockets in it.
        for pvc in spec.get("storage", {}).get("pvc", []):
            steps.append(["mount", "--bind", str(image.claim(pvc["claimName"])), pvc["path"]])
        script = " && ".join([*map(shlex.join, steps), 'exec "$@"'])
        self.process = subprocess.Popen(
            [*CONTAINER, "sh", "-c", script, "pod", *command],
            env=env,
            cwd=self.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.lines = []  # Each with the time at which it was written.
        self.exit_code = None
        self._recorder = threading.Thread(target=self._record, daemon=True)
        self._recorder.start()

    def _record(self):
        with self.process:
            for line in self.process.stdout:
                self.lines.append((datetime.now(UTC), line))
        self.exit_code = self.process.returncode

    @property
    def phase(self):
        return {None: "Running", 0: "Succeeded"}.get(self.exit_code, "Failed")

    @property
    def log(self):
        return b"".join(line for _, line in self.lines).decode(errors="replace")

    def processes(self):
        """The container's first process, and then the rest."""
        try:
            return psutil.Process(self.process.pid).children(recursive=True) if self.exit_code is None else []
        except psutil.NoSuchProcess:
            return []

    def end(self, grace=0):
        try:
            for first in self.processes()[:1]:
                first.send_signal(signal.SIGTERM if grace else signal.SIGKILL)
            self.process.wait(grace or 10)
        except (subprocess.TimeoutExpired, psutil.NoSuchProcess):
            self.process.kill()
        self._recorder.join()


class Workload:
    def __init__(self, kind, body, image):
        self.kind, self.body, self.image, self.id = kind, body, image, str(uuid.uuid4())
        self.name = body["name"] + (f"-{self.id[:5]}" if body.get("useGivenNameAsPrefix") else "")
        self.pods = []
        self.shown = None  # A phase to report instead of the pods' own.
        self.message = ""
        self._network = ThreadPoolExecutor(1, initializer=enter_new_network)  # A namespace belongs to a thread.

    def start(self, *, master=False):
        """With `master`, there is one whether it was asked for or not."""
        spec, env, names = self.body["spec"], {}, ["0-0"]
        if self.kind == "distributed":
            names = ["master-0"] * (master or self.body.get("masterSpecSameAsWorker", False))
            names += [f"worker-{index}" for index in range(spec["numWorkers"])]
            env = {"MASTER_ADDR": f"{self.name}-{names[0]}", "MASTER_PORT": "23456", "WORLD_SIZE": str(len(names))}
        pods = [
            self._network.submit(Pod, f"{self.name}-{name}", f"127.0.0.{index + 2}", spec, self.image, env)
            for index, name in enumerate(names)
        ]
        self.pods, self.shown, self.message = [pod.result() for pod in pods], None, ""

    @property
    def phase(self):
        phases = {pod.phase for pod in self.pods}
        if self.shown or not phases:
            return self.shown or "Pending"
        return "Failed" if "Failed" in phases else "Running" if "Running" in phases else "Completed"

    def connect(self, port):
        """As the kubelet forwards a port: to localhost, inside the pod."""
        return self._network.submit(socket.create_connection, ("127.0.0.1", port)).result()

    def suspend(self):
        self._delete_pods(grace=5)
        self.shown = "Stopped"

    def close(self, grace=0):
        self._delete_pods(grace)
        self._network.shutdown()

    def _delete_pods(self, grace):
        """Their logs go with them."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda pod: pod.end(grace), self.pods))
        self.pods = []
