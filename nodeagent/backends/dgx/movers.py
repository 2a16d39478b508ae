"""Files to and from the PVC. From outside the cluster, they travel in the arguments and logs of short workspaces."""

import io
import logging
import tarfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from nodeagent import archive
from nodeagent.backends.dgx import bodies
from nodeagent.backends.dgx.bodies import WORKSPACES
from nodeagent.backends.dgx.chunks import Body, rounds
from nodeagent.backends.dgx.cluster_api import PodApi
from nodeagent.backends.dgx.project import Project
from nodeagent.backends.dgx.settings import Settings
from nodeagent.errors import NodeagentError, RefusedError, UnavailableError

AT_ONCE = 8
_log = logging.getLogger(__name__)


def upload(project: Project, tarballs: Mapping[str, bytes], run: str) -> None:
    if project.settings.launched_from_cluster:
        for folder, data in tarballs.items():
            _unpack(project.settings, Path(folder), data)
        return
    abandoned = threading.Event()

    def move(body: Body) -> None:
        if not abandoned.is_set():
            with _finished(project, body, abandoned):
                pass

    # In threads, which Ctrl-C does not interrupt: each lives to delete the workspace that it made.
    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            for turn in rounds(project.settings, tarballs, run):
                for done in as_completed([pool.submit(move, body) for body in turn]):
                    done.result()
        finally:
            abandoned.set()


def download(project: Project, path: Path, run: str) -> bytes:
    """A text file, or nothing if there is none."""
    script = f'test ! -e "$FOLDER/{path.name}" || cat "$FOLDER/{path.name}"'
    body = bodies.workspace(project.settings, f"na-get-{run}", script, str(path.parent))
    with _finished(project, body, threading.Event()):
        return PodApi(project, WORKSPACES, body["name"]).log()


@contextmanager
def _finished(project: Project, body: Body, abandoned: threading.Event) -> Iterator[None]:
    """Runs a workspace to its end, and deletes it whatever happens."""
    name, workload_id = body["name"], None
    try:
        workload_id = project.create(WORKSPACES, body, unique="FOLDER")
        _await(project, name, workload_id, abandoned)
        yield
    finally:
        try:
            if workload_id := workload_id or (project.named(name) or {}).get("id"):
                project.delete(WORKSPACES, workload_id)
        except NodeagentError as error:
            _log.warning("the workspace %s may be left over: %s", name, error.message)


def _await(project: Project, name: str, workload_id: str, abandoned: threading.Event) -> None:
    deadline = time.monotonic() + (limit := project.settings.mover_timeout)
    while not abandoned.wait(project.settings.poll_interval):
        workload = project.get(workload_id) or {"phase": "not listed"}
        phase, why = workload["phase"], workload.get("phaseMessage") or "no reason is given"
        if phase == "Completed":
            return
        if phase in ("Failed", "Stopped"):
            with suppress(NodeagentError):
                why = PodApi(project, WORKSPACES, name).log(tailLines=5).decode(errors="replace").strip() or why
            raise UnavailableError(f"the workspace {name}, which moves files on the PVC, has {phase.lower()}: {why}")
        if time.monotonic() > deadline:
            message = f"the workspace {name}, which moves files on the PVC, is still {phase} after {limit:g} s: {why}"
            raise UnavailableError(message, "a longer mover_timeout")


def _unpack(settings: Settings, folder: Path, data: bytes) -> None:
    if not any(folder.is_relative_to(pvc["path"]) and Path(pvc["path"]).is_dir() for pvc in settings.pvcs):
        raise RefusedError(f"the PVC that holds {folder} is not mounted here", "launched_from_cluster = false")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            for member in tar:
                archive.extract(tar, member, PurePosixPath(member.name), folder)
    except OSError as error:
        raise RefusedError(f"cannot write to {folder}: {error.strerror}") from None
