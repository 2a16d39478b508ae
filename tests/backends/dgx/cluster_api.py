"""The stand-in's Cluster API: pods' logs and ports."""

import asyncio
import contextlib
from datetime import datetime

from aiohttp import WSCloseCode, WSMsgType, web

from tests.backends.dgx.tenant import PROJECT, Refusal

KINDS = {"distributed/pytorch": "distributed", "workspace/runai": "workspaces"}
MAX_MESSAGE = 32 * 1024  # The real server reads no more of a message.
RECORD = 16 * 1024  # Container runtimes store a longer line in parts, which the kubelet counts as lines.


def render(lines, query):
    if "sinceTime" in query:
        since = datetime.fromisoformat(query["sinceTime"]).replace(microsecond=0)
        lines = [(when, line) for when, line in lines if when >= since]
    if "tailLines" in query:
        records = [(when, line[at : at + RECORD]) for when, line in lines for at in range(0, len(line), RECORD)]
        lines = records[-int(query["tailLines"]) :]
    stamped = query.get("timestamps") == "true"
    return b"".join(f"{when:%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() * stamped + line for when, line in lines)


class ClusterApi:
    def __init__(self, tenant):
        self.tenant = tenant

    def routes(self):
        workload = f"/cluster-api/api/v1/{PROJECT}/workloads/{{type}}/{{framework}}/{{name}}"
        return [
            web.get(f"{workload}/logs", self.logs),
            web.get(f"{workload}/logs/download", self.download),
            web.get(f"{workload}/port-forward", self.port_forward),
        ]

    def find(self, request):
        workload = self.tenant.named(request.match_info["name"])
        if workload is None or workload.kind != KINDS.get("{type}/{framework}".format_map(request.match_info)):
            raise web.HTTPInternalServerError(text="failed to locate the workload")
        # With no pod named, it is any of them.
        pods = [pod for pod in workload.pods if request.query.get("pod", pod.name) == pod.name]
        if not pods:
            raise Refusal(404, "no such pod")
        return workload, pods[-1]

    async def download(self, request):
        return web.Response(body=render(self.find(request)[1].lines, request.query))

    async def logs(self, request):
        _, pod = self.find(request)
        socket = web.WebSocketResponse()
        if not socket.can_prepare(request):
            raise web.HTTPUpgradeRequired
        await socket.prepare(request)
        sent = 0
        with contextlib.suppress(ConnectionError):
            while self.tenant.is_authorized(request):
                ended, lines = pod.exit_code is not None, pod.lines[sent:]
                sent += len(lines)
                data = render(lines, request.query)
                for start in range(0, len(data), 1000):  # A message need not be a whole line.
                    await socket.send_bytes(data[start : start + 1000])
                if ended or request.query.get("follow") != "true":
                    await socket.close()
                with contextlib.suppress(TimeoutError):
                    await socket.receive(timeout=0.02)
                if socket.closed:
                    return socket
            await socket.close(code=WSCloseCode.POLICY_VIOLATION)
        return socket

    async def port_forward(self, request):
        """One WebSocket is one TCP connection, and its binary messages are the bytes."""
        workload, _ = self.find(request)
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE)
        await socket.prepare(request)
        with contextlib.suppress(ConnectionError):
            reader, writer = await asyncio.open_connection(sock=workload.connect(int(request.query["port"])))
            answering = asyncio.create_task(answer(reader, socket))
            with contextlib.closing(writer):
                async for message in socket:
                    if message.type == WSMsgType.BINARY:
                        writer.write(message.data)
                        await writer.drain()
            await answering
        await socket.close()
        return socket


async def answer(reader, socket):
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(MAX_MESSAGE):
            await socket.send_bytes(data)
    await socket.close()
