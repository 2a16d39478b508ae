"""Fits tarballs into the arguments of workspaces."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

from nodeagent.backends.dgx import bodies
from nodeagent.backends.dgx.settings import Settings
from nodeagent.errors import RefusedError

MAX_CHUNKS = 500
_SCRIPT_CHARS = 300  # At least as many as a mover's script has besides its data.
Body = dict[str, Any]


def rounds(settings: Settings, tarballs: Mapping[str, bytes], run: str) -> tuple[list[Body], list[Body]]:
    """The workspaces that unpack each tar.gz into its folder: those that carry data, and then those that join it."""
    carriers: list[Body] = []
    joiners: list[Body] = []
    size = (settings.max_args_chars - _SCRIPT_CHARS) // 4 * 3

    def add(turn: list[Body], folder: str, *steps: str) -> None:
        script = " && ".join([f'mkdir -p "$FOLDER/{staging}"', f'cd "$FOLDER/{staging}"', *steps])
        turn.append(bodies.workspace(settings, f"na-put-{run}-{len(carriers) + len(joiners)}", script, folder))

    staging = f".upload-{run}"
    for folder, data in tarballs.items():
        if len(data) > MAX_CHUNKS * size:
            raise RefusedError(
                f"the upload is {len(data):,} bytes when compressed, and at most {MAX_CHUNKS * size:,} can be sent",
                "keep data on the PVC and out of the working directory, or use launched_from_cluster",
            )
        chunks = [base64.b64encode(data[start : start + size]).decode() for start in range(0, len(data), size)]
        writes = [f"echo {chunk} | base64 -d > {index:03}" for index, chunk in enumerate(chunks)]
        check = f'echo "{hashlib.sha256(data).hexdigest()}  all" | sha256sum -c'
        unpack = ["cat [0-9]* > all", check, "tar -xzof all -C ..", "cd ..", f"rm -r {staging}"]
        if len(writes) == 1:
            add(carriers, folder, *writes, *unpack)
        else:
            for write in writes:
                add(carriers, folder, write)
            add(joiners, folder, *unpack)
    return carriers, joiners
