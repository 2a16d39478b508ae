"""Reaches into a pod: its log, its ports, and commands in it."""

import json
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from nodeagent.backends.kuberay.api import BROKEN, Api, lines
from nodeagent.backends.kuberay.rules import Json
from nodeagent.errors import DeniedError, RefusedError, UnavailableError, UnknownCallerError

_DATA, _EXEC_RESULT = b"\0", b"\3"  # Channels.
_PATIENCE = 30
_QUIET_SECONDS = 300  # A log that is silent for this long is asked for again, in case the connection has died.


class PodLog:
    """Each read goes on where the last one ended. It goes by time, since the kubelet drops the start of a long log."""

    def __init__(self, api: Api, pod: Json) -> None:
        self._api, self._path = api, f"pods/{pod['metadata']['name']}/log"
        self._query = {"container": pod["spec"]["containers"][0]["name"], "timestamps": "true"}
        self._time, self._count = "", 0  # Of the last line read, and of the lines read that have that time.
        self.broke_off = False

    def read(self, *, follow: bool = False, **query: str) -> Iterator[str]:
        query |= {**self._query, "follow": str(follow).lower()}
        start, repeats = self._time, self._count
        if start:
            query["sinceTime"] = f"{start[:19]}{start[29:]}"  # Whole seconds.
        self.broke_off = False
        try:
            for line in lines(self._api.open("GET", self._path, None, patience=_QUIET_SECONDS, **query)):
                time, _, text = line.decode(errors="replace").partition(" ")
                if time < start or (time == start and (repeats := repeats - 1) >= 0):
                    continue
                self._time, self._count = time, self._count + 1 if time == self._time else 1
                yield text
        except BROKEN:
            self.broke_off = True
        except (DeniedError, UnknownCallerError):
            raise
        except RefusedError:
            return  # The container has not started, or the pod has gone.


def execute(api: Api, pod: Json, *command: str) -> None:
    name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]["name"]
    with closing(api.channels(f"pods/{name}/exec", container=container, command=command, stderr="true")) as stream:
        stream.settimeout(_PATIENCE)
        with suppress(*BROKEN):
            for message in _messages(stream):
                if message[:1] == _EXEC_RESULT and message[1:] and json.loads(message[1:])["status"] == "Success":
                    return
    raise UnavailableError(f"cannot run {command[0]} in pod {name}")


def connect(api: Api, pod: Json, port: int) -> socket.socket:
    stream = api.channels(f"pods/{pod['metadata']['name']}/portforward", ports=port)
    near, far = socket.socketpair()
    threading.Thread(target=_carry, args=[stream, far], daemon=True).start()
    return near


def _carry(stream: Any, far: socket.socket) -> None:
    outward = threading.Thread(target=_send, args=[far, stream], daemon=True)
    outward.start()
    with far:
        with suppress(*BROKEN):
            greeted = set()  # Each channel starts with the port's number.
            for message in _messages(stream):
                if (channel := message[:1]) not in greeted:
                    greeted.add(channel)
                elif channel == _DATA:
                    far.sendall(message[1:])
                else:
                    break  # Nothing listens there.
        with suppress(OSError):
            far.shutdown(socket.SHUT_RDWR)
        outward.join()
        stream.shutdown()


def _send(far: socket.socket, stream: Any) -> None:
    with suppress(*BROKEN):
        while data := far.recv(1 << 16):
            stream.send_binary(_DATA + data)
        # The protocol cannot close one direction. A caller who has closed only that one still awaits an answer.
        hang_up = select.poll()
        hang_up.register(far, select.POLLHUP)
        hang_up.poll()
    with suppress(*BROKEN):
        stream.abort()


def _messages(stream: Any) -> Iterator[bytes]:
    while message := stream.recv():
        yield message
