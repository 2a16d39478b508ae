"""Examines this host from a child process, so that no check can hang, crash or enlarge the caller."""

import sys

from nodeagent.doctor import bounded
from nodeagent.doctor.subject import PATIENCE, Check, Subject
from nodeagent.model import codec
from nodeagent.model.status import Finding

_START_SECONDS = 10.0
_MAX_OUTPUT = 1 << 20


async def examine(subject: Subject) -> list[Finding]:
    """Return the findings of every check. One that cannot finish is itself a failure."""
    command = [sys.executable, "-P", "-m", "nodeagent.doctor.child", codec.dumps(subject)]
    patience = max(PATIENCE, subject.gpu_timeout) + _START_SECONDS
    try:
        outcome = await bounded.run(command, patience, _MAX_OUTPUT)
    except OSError as error:
        problem = str(error)
    else:
        if outcome.code == 0:
            return [codec.loads(Finding, line) for line in outcome.output.splitlines() if line.startswith("{")]
        problem = f"no answer within {patience:g} s" if outcome.code is None else outcome.last_line[-300:]
    fix = "check the host's load and memory, and the installation of nodeagent"
    return [Check(subject.name, "doctor").failure(f"the checks could not run: {problem}", fix)]
