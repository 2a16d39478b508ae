"""Stands in for the kubelets of four nodes with 8 GPUs each. The API server passes it logs, exec and port forwards."""

import asyncio
import json
import ssl
import threading
from contextlib import suppress

from aiohttp import web

from tests.backends.kuberay.control_plane import free_port
from tests.backends.kuberay.loop import Loop
from tests.backends.kuberay.pods import Pod

NODES = 4
CAPACITY = {"cpu": "64", "memory": "512Gi", "nvidia.com/gpu": "8", "pods": "100"}


class Kubelet(Loop):
    WATCHES = ("pods",)

    def __init__(self, api, folder, image_env):
        super().__init__(api)
        self.folder, self.image_env = folder, image_env
        self.pods, self.secrets = {}, {}
        self.events = asyncio.new_event_loop()

    def __enter__(self):
        port, application = free_port(), web.Application()
        application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", self.log)
        application.router.add_get("/exec/{namespace}/{pod}/{container}", self.execute)
        application.router.add_get("/portForward/{namespace}/{pod}", self.forward)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.api.certificate, self.api.key)
        self.runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        self.events.run_until_complete(self.runner.setup())
        self.events.run_until_complete(web.TCPSite(self.runner, "127.0.0.1", port, ssl_context=tls).start())
        threading.Thread(target=self.events.run_forever, daemon=True).start()
        status = {"capacity": CAPACITY, "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": port}}
        for index in range(NODES):
            self.api("POST", "/api/v1/nodes", {"metadata": {"name": f"node-{index}"}, "status": status})
        return super().__enter__()

    def __exit__(self, *error):
        try:
            super().__exit__(*error)
        finally:
            for pod in self.pods.values():
                pod.ending.set()
            for pod in self.pods.values():
                pod.join()
            asyncio.run_coroutine_threadsafe(self.runner.cleanup(), self.events).result()
            self.events.call_soon_threadsafe(self.events.stop)

    def reconcile(self):
        self.each("pods", self.pod)

    def pod(self, resource):
        name, uid = resource["metadata"]["name"], resource["metadata"]["uid"]
        if "nodeName" not in resource["spec"]:
            return
        if uid not in self.pods:
            self.pods[uid] = Pod(self, resource)
            self.pods[uid].start()
        if "deletionTimestamp" in resource["metadata"]:
            self.pods[uid].ending.set()
            if not self.pods[uid].is_alive() and resource["metadata"]["deletionGracePeriodSeconds"]:
                self.api("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    def named(self, request, runs=1):
        pods = [pod for pod in list(self.pods.values()) if pod.name == request.match_info["pod"]]
        if not pods or len(pods[-1].runs) < runs:
            raise web.HTTPBadRequest(text="the container is waiting to start, or has no previous run")
        return pods[-1]

    async def log(self, request):
        back = 2 if request.query.get("previous") == "true" else 1
        container, sent = self.named(request, back).runs[-back], 0
        reply = web.StreamResponse()
        await reply.prepare(request)
        since = request.query.get("sinceTime", "").removesuffix("Z")
        while True:
            more = container.reader.is_alive() and request.query.get("follow") == "true"
            for time, line in container.lines[sent:]:
                sent += 1
                if time >= since:
                    await reply.write(f"{time} ".encode() * (request.query.get("timestamps") == "true") + line)
            if not more:
                return reply
            await asyncio.sleep(0.05)

    async def execute(self, request):
        container, stream = self.named(request).runs[-1], await _channels(request)
        status = "Failure"
        with suppress(OSError, ValueError):
            if (await asyncio.to_thread(container.run, request.query.getall("command"))).returncode == 0:
                status = "Success"
        await stream.send_bytes(b"\2")
        await stream.send_bytes(b"\3" + json.dumps({"status": status}).encode())
        await stream.close()
        return stream

    async def forward(self, request):
        pod, port, stream = self.named(request), int(request.query["port"]), await _channels(request)
        for channel in (b"\0", b"\1"):
            await stream.send_bytes(channel + port.to_bytes(2, "little"))
        try:
            reader, writer = await asyncio.open_connection(pod.address, port)
        except OSError as error:
            await stream.send_bytes(f"\1error forwarding port {port}: {error}".encode())
            return stream

        async def answer():
            with suppress(OSError):
                while data := await reader.read(1 << 15):
                    await stream.send_bytes(b"\0" + data)
            await stream.close()

        answering = asyncio.create_task(answer())
        try:
            async for message in stream:
                if message.type is web.WSMsgType.BINARY:
                    writer.write(message.data[1:])
        finally:
            writer.close()
        await answering
        return stream


async def _channels(request):
    stream = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
    await stream.prepare(request)
    return stream
