"""Runs a local Ray cluster for as long as any driver uses it. Started by path: `_keeper.py FOLDER COMMAND...`.

Each driver holds a shared lock on FOLDER, which the kernel frees however the driver ends.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading

STOP_TIMEOUT = 10


def main(folder: str, *command: str) -> None:
    ray = subprocess.Popen(command, start_new_session=True)
    done = threading.Event()

    def wait_for_last_driver() -> None:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        done.set()

    def wait_for_ray() -> None:
        os.waitid(os.P_PID, ray.pid, os.WEXITED | os.WNOWAIT)  # Unreaped, its group's id cannot pass to another.
        done.set()

    signal.signal(signal.SIGTERM, lambda *_: done.set())
    exit_of_ray = threading.Thread(target=wait_for_ray, daemon=True)
    exit_of_ray.start()
    threading.Thread(target=wait_for_last_driver, daemon=True).start()
    done.wait()
    has_failed = os.waitid(os.P_PID, ray.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)

    os.kill(ray.pid, signal.SIGTERM)
    exit_of_ray.join(STOP_TIMEOUT)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(ray.pid, signal.SIGKILL)
    if not has_failed:  # Its logs are all that can say why.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
