"""Finds the uv binary and runs it."""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nodeagent.venvs.errors import BuildError
from nodeagent.venvs.settings import redact

_STEP = re.compile(r"\s*((Resolved|Downloading|Building|Built|Prepared|Installed|Bytecode compiled) \S.*)")
_KEPT_LINES = 200


def find_uv(settings: Mapping[str, str]) -> Path | None:
    if named := settings.get("NODEAGENT_UV"):
        return Path(named)
    # The uv package puts its binary beside the `lib` that holds it. Asking it would cost more than a cache hit does.
    installed = [Path(entry) for entry in sys.path if os.path.isfile(f"{entry}/uv/_find_uv.py")]
    folders = [folder / "bin" for site in installed for folder in (*site.parents[2:3], site)]
    folders += map(Path, filter(None, [*os.get_exec_path(settings), *os.get_exec_path()]))
    # Resolved, since inside a job PATH holds a link that goes when the job does.
    return next((Path(os.path.realpath(uv)) for folder in folders if _is_program(uv := folder / "uv")), None)


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


@dataclass(frozen=True)
class Uv:
    settings: Mapping[str, str]
    build_env: Mapping[str, str]
    secrets: Mapping[str, str]
    cache: Path
    progress: Callable[[str], None]

    @property
    def env(self) -> dict[str, str]:
        # Another venv's build may hold uv's lock on an sdist for as long as that compiles.
        defaults = {"UV_LOCK_TIMEOUT": "86400", "UV_PYTHON_PREFERENCE": "system", "GIT_TERMINAL_PROMPT": "0"}
        if {"UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON"} & {*self.settings, *self.build_env}:
            del defaults["UV_PYTHON_PREFERENCE"]  # uv refuses the two together.
        fixed = {"UV_CACHE_DIR": str(self.cache), "NO_COLOR": "1", "UV_NO_PROGRESS": "1", "UV_NO_WRAP": "1"}
        # A venv of symlinks would break as uv's cache is trimmed, and clones could not be told from copies.
        fixed["UV_LINK_MODE"] = "hardlink"
        return {**defaults, **self.settings, **self.build_env, **self.secrets, **fixed}

    def run(self, task: str, *arguments: str | Path, cwd: Path, env: Mapping[str, str] = {}) -> str:
        """Returns uv's output. `task` completes the error's sentence "uv could not ..."."""
        import shutil
        import subprocess
        import tempfile

        binary = find_uv(self.settings)
        if binary is None:
            raise BuildError("there is no uv on this node", "install the uv package beside nodeagent")
        # Training on the same node comes first. The kernel derives the disk's priority from this one.
        politely = [nice, "-n", "10"] if (nice := shutil.which("nice")) and _is_program(binary) else []
        messages: deque[str] = deque(maxlen=_KEPT_LINES)
        with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
            try:
                process = subprocess.Popen(
                    [*politely, binary, *arguments],
                    cwd=cwd,
                    env={**self.env, **env},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.PIPE,
                    encoding="utf-8",
                    errors="replace",
                )
            except OSError as error:
                raise BuildError(f"cannot run uv at {binary}: {error.strerror}") from None
            with process:
                assert process.stderr is not None
                failing = False
                for line in process.stderr:
                    failing = failing or line.startswith("error")
                    if not failing and (step := _STEP.match(line)):
                        sentence = re.sub(r" @ file://.*", "", self._redact(step[1]))
                        self.progress(sentence[0].lower() + sentence[1:])
                    elif not line.startswith(("Using ", " + ")):
                        messages.append(line)
            if process.returncode != 0:
                message = "".join(messages).rstrip() or f"it said nothing, and its exit code was {process.returncode}"
                raise BuildError(f"uv could not {task}:\n{self._redact(message)}")
            output.seek(0)
            return output.read()

    def _redact(self, text: str) -> str:
        return redact(text, self.settings, self.secrets)
