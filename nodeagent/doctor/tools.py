"""The uv and the Python that venvs are built with."""

import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding
from nodeagent.venvs.python import own_python
from nodeagent.venvs.uv import find_uv

# Distributions and builds from source leave these out, and Ray and PyTorch import them.
_PYTHON_PROBE = "import ctypes, platform, ssl, zlib; print('Python', platform.python_version())"


def examine_uv(check: Check, subject: Subject) -> Iterator[Finding]:
    fix = "install the uv package beside nodeagent, or name a working uv in NODEAGENT_UV"
    if uv := find_uv({"NODEAGENT_UV": subject.uv} if subject.uv else {}):
        yield _try(check, subject, uv, ["--version"], fix)
    else:
        yield check.failure("there is no uv", fix)


def examine_python(check: Check, subject: Subject) -> Iterator[Finding]:
    fix = "install nodeagent with a complete Python, such as one from `uv python install`"
    yield _try(check, subject, Path(own_python().executable), ["-I", "-c", _PYTHON_PROBE], fix)


def _try(check: Check, subject: Subject, program: Path, arguments: list[str], fix: str) -> Finding:
    try:
        ran = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        return check.failure(f"{program} cannot be run: {error.strerror}", fix)
    if ran.returncode != 0:
        said = ran.stderr.strip().rpartition("\n")[2][:200]
        return check.failure(f"{program} fails: {said or f'exit code {ran.returncode}'}", fix)
    if subject.shared and (closed := _closed_to_others(program.resolve())):
        detail = f"jobs run as other users, and {closed} keeps them from {program}"
        return check.failure(detail, "install it where every user can run it, such as under /opt")
    return check.ok(f"{ran.stdout.strip()[:100]} at {program}")


def _closed_to_others(program: Path) -> Path | None:
    return next(
        (path for path in (*reversed(program.parents), program) if not path.stat().st_mode & stat.S_IXOTH), None
    )
