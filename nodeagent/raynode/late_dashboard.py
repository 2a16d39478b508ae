"""Ray's dashboard, once it is wanted or the job has had time to start. Runs by path under the job's Python.

Its ten or so processes cost more to start than the rest of the cluster. Its port is open from the first, so a request
that comes early only waits.
"""

from __future__ import annotations

import runpy
import select
import socket
import sys

DELAY = 30  # Seconds.


def main(descriptor: str, script: str, *arguments: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    select.select([listener], [], [], DELAY)
    sys.argv = [script, *arguments]
    from aiohttp import web

    web.TCPSite = lambda runner, *_, **__: web.SockSite(runner, listener)  # type: ignore[misc, assignment]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
