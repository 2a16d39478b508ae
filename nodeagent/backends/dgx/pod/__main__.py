"""Starts the pod's program, and stays behind to reap orphans: Ray leaves some, and this is process 1."""

import os
import signal
import sys
from pathlib import Path

from .roles import run

if (child := os.fork()) == 0:
    os._exit(run(Path(__file__).parents[1]))
signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
while (ended := os.wait())[0] != child:
    pass
code = os.waitstatus_to_exitcode(ended[1])
sys.exit(code if code >= 0 else 128 - code)
