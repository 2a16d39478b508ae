"""Ray clusters of one node that `init_ray` starts, and shares between the drivers that see the same GPUs.

Each has a private folder, which holds its token and Ray's files. Its raylet's environment names that folder and says
whom the cluster suits, so there is no list of clusters that could go stale.
"""

import contextlib
import fcntl
import hashlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from nodeagent.errors import UnavailableError
from nodeagent.raynode import NO_METRICS_ENV, PATIENT_ENV, QUIET_ENV, ray_temp_dir, start_command
from nodeagent.workers._environ import SEE_ALL_GPUS
from nodeagent.workers._nodes import natural
from nodeagent.workers._ports import claim_name
from nodeagent.workers._raylets import running_raylets

FOLDER_MARK = "NODEAGENT_LOCAL_RAY_DIR"
KEY_MARK = "NODEAGENT_LOCAL_RAY_KEY"
NODE_IP = "127.0.0.2"  # Ray would replace 127.0.0.1 with an address that it finds by looking outwards.
START_TIMEOUT = 180.0


@dataclass(frozen=True)
class LocalCluster:
    address: str
    folder: Path

    def variables(self) -> dict[str, str]:
        """For Ray's own processes, and for each driver."""
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": (self.folder / "token").read_text()}
        if not (find_spec("aiohttp_cors") and find_spec("opencensus")):
            env |= NO_METRICS_ENV
        return env


def find_or_start(log_dir: str | os.PathLike[str] | None) -> LocalCluster:
    """The cluster stays up until this process, and every other that called this for it, has ended."""
    gpus = _visible_gpus()
    # Workers run in the raylet's Python, and a job's processes end with it, so neither is shared with another.
    owner = (gpus, sys.prefix, os.environ.get("NODEAGENT_JOB_ID"), os.geteuid())
    key = hashlib.sha256(repr(owner).encode()).hexdigest()[:16]
    with _one_at_a_time(key):
        for raylet in running_raylets():
            if raylet.marks.get(KEY_MARK) == key and _hold(folder := Path(raylet.marks[FOLDER_MARK])) is not None:
                return LocalCluster(raylet.head, folder)
        return _start(key, gpus, log_dir)


def _visible_gpus() -> list[str] | None:
    """None means all."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return sorted({gpu.strip() for gpu in listed.split(",")} - {"", "-1", "NoDevFiles"}, key=natural)


@contextlib.contextmanager
def _one_at_a_time(key: str) -> Iterator[None]:
    """Two drivers that start together would each start a cluster, and hand out the same GPUs twice."""
    deadline = time.monotonic() + START_TIMEOUT
    while not (claim := claim_name(f"local-ray/{key}")) and time.monotonic() < deadline:
        time.sleep(0.05)
    with claim or contextlib.nullcontext():
        yield


def _hold(folder: Path) -> int | None:
    """Keeps the cluster up while the returned descriptor is open. None if it is already stopping."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _start(key: str, gpus: list[str] | None, log_dir: str | os.PathLike[str] | None) -> LocalCluster:
    if log_dir is not None:
        Path(log_dir).mkdir(parents=True, exist_ok=True)
    folder = _new_folder()
    hold = _hold(folder)
    assert hold is not None
    if log_dir is not None:
        (folder / "r").symlink_to(Path(log_dir).resolve())
    (folder / "token").write_text(secrets.token_hex(32))
    port, client_port = _unused_ports(2)
    cluster = LocalCluster(f"{NODE_IP}:{port}", folder)
    arguments = [
        *("--head", "--block", "--include-dashboard=false", f"--node-ip-address={NODE_IP}", f"--temp-dir={folder}/r"),
        # The defaults of these are fixed, and would collide with another cluster's.
        *(f"--port={port}", "--dashboard-agent-listen-port=0"),
        *([f"--ray-client-server-port={client_port}"] if find_spec("grpc") else []),  # Refused without grpc.
        *("--min-worker-port=0", "--max-worker-port=0"),
        *([] if gpus is None else [f"--num-gpus={len(gpus)}"]),
    ]
    own = {name: value for name, value in os.environ.items() if name not in (SEE_ALL_GPUS, "RAY_ADDRESS")}
    env = {**PATIENT_ENV, **own, **QUIET_ENV, **cluster.variables(), FOLDER_MARK: str(folder), KEY_MARK: key}
    if gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    keeper = [sys.executable, "-I", str(Path(__file__).with_name("_keeper.py")), str(folder)]
    with tempfile.TemporaryFile() as output:
        # A session of its own: Ctrl-C is for the driver, which may need Ray in order to save its work.
        process = subprocess.Popen(
            [*keeper, *start_command(sys.executable, folder, arguments)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            if not _came_up(cluster, process):
                output.seek(0)
                said = output.read().decode(errors="replace").strip()[-2000:]
                raise UnavailableError(f"a local Ray cluster did not start:\n{said}")
        except BaseException:
            os.close(hold)
            raise
    process.returncode = 0  # It is meant to outlive this object, so Popen has nothing to warn about.
    return cluster


def _new_folder() -> Path:
    """Ray's sockets go in here, and a socket's path is limited to 107 bytes."""
    if attempt := os.environ.get("NODEAGENT_ATTEMPT_ID"):
        # The end of a job kills the keeper before it can clean up, but the supervisor removes this folder.
        parent = ray_temp_dir(attempt)
        parent.mkdir(mode=0o700, exist_ok=True)
        if parent.lstat().st_uid != os.geteuid():  # Its owner could swap the token and the sockets.
            raise UnavailableError(f"{parent}, which is for this job's Ray, belongs to another user")
        return Path(tempfile.mkdtemp(prefix="", dir=parent))
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    return Path(tempfile.mkdtemp(prefix="na-ray-", dir=short))


def _came_up(cluster: LocalCluster, keeper: "subprocess.Popen[bytes]") -> bool:
    deadline = time.monotonic() + START_TIMEOUT
    while keeper.poll() is None and time.monotonic() < deadline:
        # `ray start` writes this last. A log_dir may still hold that of an earlier run.
        with contextlib.suppress(FileNotFoundError):
            if (cluster.folder / "r" / "ray_current_cluster").read_text().strip() == cluster.address:
                return True
        time.sleep(0.02)
    return False


def _unused_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(count)]
