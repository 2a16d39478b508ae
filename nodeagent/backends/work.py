"""What an executor is asked to run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from nodeagent.backends import packing, scripts
from nodeagent.client.selection import Selection
from nodeagent.errors import RefusedError
from nodeagent.model.venv import VenvSpec


class Kind(StrEnum):
    JOB = "job"
    CLUSTER = "cluster"


@dataclass(frozen=True)
class Work:
    """A cluster, a job with a cluster of its own, or a job on an existing one.

    For the first two, every pod has `env` and `secrets`, unpacks `archive` into a folder (which pods may share),
    sources `prepare` there with bash, and starts Ray from that same shell: with the `python` and `ray` that are then
    first on PATH. Once all have joined, a job runs `script` on the head, in that folder and with those variables.
    A job on an existing cluster goes through Ray's Jobs API, with the unpacked `archive` as its `working_dir`.
    """

    kind: Kind
    name: str  # A DNS label. An executor refuses one that is too long for it.
    command: str = ""  # For bash. A cluster has none.
    cluster: str | None = None  # The existing cluster that a job runs on.
    selection: Selection | None = None  # The code.
    workdir: str = "."  # Where the command starts, relative to the code's root.
    venv: VenvSpec = field(default_factory=VenvSpec)
    setup: str = ""  # The pre-Ray commands, as one script to source. It fails if its last status is not 0.
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # Variables too.
    runtime_env: Mapping[str, Any] = field(default_factory=dict)  # Ray's, for the command. It names no local folder.
    time_limit: float | None = None  # In seconds.

    def __post_init__(self) -> None:
        for name in (self.name, *filter(None, [self.cluster])):
            require_name(name)

    @property
    def folder(self) -> Path | None:
        """The working directory on this machine."""
        return self.selection.root / self.workdir if self.selection else None

    @cached_property
    def archive(self) -> bytes | None:
        """The code as a tar.gz whose bytes depend on nothing else, with the worker library if the code imports it.

        None if there is nothing to send.
        """
        # On an existing cluster, Ray puts the root on every worker's path.
        return packing.pack(self.selection, self.command, library_in="" if self.cluster else scripts.LIBRARY)

    @property
    def prepare(self) -> str:
        """Bash to source in the code's root. It leaves the shell in `workdir`, with NODEAGENT_CODE_DIR at the root.

        It builds the venv, makes the worker library importable, and runs the pre-Ray commands. The first failure exits
        the shell with its code. It sets no trap, leaves `set -e` off, and holds no secret.
        """
        return scripts.prepare(self.venv, self.workdir, self.setup)

    @property
    def script(self) -> str:
        """Bash that runs the command in `workdir` and exits with its code, for `bash -c` or a file.

        It applies `runtime_env` unless Ray's Jobs API has. On an existing cluster it starts in the code's root, and
        runs the pre-Ray commands first. Elsewhere it needs the variables of `prepare`, and starts anywhere.
        """
        if self.cluster:
            return scripts.on_cluster(self.command, self.workdir, self.setup)
        return scripts.driver(self.command, self.workdir, self.runtime_env)


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name))


def require_name(name: str) -> None:
    if not is_name(name):
        rule = "a name is up to 63 small letters, digits and -, with a letter first and no - last"
        raise RefusedError(f"{name!r:.80} cannot name a job or a cluster: {rule}")
