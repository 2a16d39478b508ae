"""Makes a Python dump its stacks on a signal. Copied into a job, and imported as each of its Pythons starts.

faulthandler needs neither the GIL nor the right to trace. It writes to a file that has no name, so that nothing is
left behind; the supervisor finds it among the process's descriptors. That Python may be much older than ours.
"""

import faulthandler
import os

SIGNAL = 53  # A real-time signal, far from both ends of their range, where libraries take theirs.
FILE_PREFIX = "nodeagent-stacks-"


def _register() -> None:
    try:
        path = os.path.join(os.path.dirname(__file__), FILE_PREFIX + str(os.getpid()))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.unlink(path)
        faulthandler.register(SIGNAL, descriptor, all_threads=True)
    except Exception:
        pass  # No job must fail for the sake of its stacks.


def _ignore() -> None:
    """faulthandler puts this back as Python exits, when a signal already on its way would fail the job."""
    try:
        import _signal  # type: ignore[import-not-found]  # `signal` itself would slow every Python's start.

        _signal.signal(SIGNAL, _signal.SIG_IGN)
    except Exception:
        pass


if __name__ == "_nodeagent_stacks":
    _ignore()
    _register()
    os.register_at_fork(after_in_child=_register)
