"""Frees a node's disk of finished attempts and idle caches. It touches jobs' files, so it runs in a child."""

import os
import time
from contextlib import suppress
from pathlib import Path

from nodeagent.agent.assignment import NodeSettings, Workspace
from nodeagent.model.venv import VenvInfo
from nodeagent.raynode import ray_temp_dir
from nodeagent.venvs import disk
from nodeagent.venvs.cache import VenvCache


def sweep(node: NodeSettings, everything_idle: bool = False) -> list[VenvInfo]:
    """Returns the evicted venvs. `everything_idle` is about the caches: attempts keep their files for their time."""
    work = node.files / "work"
    # An attempt has its record before its workspace, so one that is starting is never taken for finished.
    workspaces = [node.workspace(folder.name) for folder in disk.subfolders(work)]
    for workspace in workspaces:
        if not (node.records / workspace.root.name).exists():
            _sweep_finished(workspace, node.keep_files)
    disk.remove_discarded(work)
    disk.remove_discarded(node.files)
    return VenvCache(node.venv_cache, Path(node.uv_cache), node.build_settings).prune(
        0 if everything_idle else node.cache_budget,
        node.keep_cache,
        job_caches=Path(node.cache_dir, "jobs"),
        scratches=[workspace.scratch for workspace in workspaces],
    )


def _sweep_finished(workspace: Workspace, keep_files: float) -> None:
    # A killed supervisor leaves these two. The removal of scratch is what dates an attempt's end.
    with suppress(FileNotFoundError):
        if (temp := ray_temp_dir(workspace.root.name)).lstat().st_uid == os.getuid():  # Anyone can take the name.
            disk.remove(temp)
    disk.remove(workspace.scratch)
    with suppress(FileNotFoundError):  # Another sweep was quicker.
        if time.time() - workspace.root.stat().st_mtime > keep_files:
            disk.discard(workspace.root)
