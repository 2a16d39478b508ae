"""A stand-in Run:ai tenant on loopback, in the form in which the contract takes a backend."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web

from nodeagent import DGXCloudExecutor
from tests.backends.dgx.cluster_api import ClusterApi
from tests.backends.dgx.pods import Image
from tests.backends.dgx.tenant import CLIENT_ID, CLIENT_SECRET, PROJECT, Tenant


class World:
    def __init__(self, folder, python):
        self.tenant = Tenant(Image(folder, python))
        self.pvc = self.tenant.image.claim("shared")
        self.mount = folder / "mount"  # Where pods see it. Outside them, this is an empty folder.
        self._secret_file = folder / "client-secret"
        for each in (self.pvc, self.mount):
            each.mkdir(parents=True)
        self._secret_file.write_text(f"{CLIENT_SECRET}\n")

    def executor(self, nodes=2, gpus_per_node=1, **overrides):
        given = {"client_secret": CLIENT_SECRET, "pvcs": [{"claimName": "shared", "path": str(self.mount)}]}
        return DGXCloudExecutor(nodes=nodes, gpus_per_node=gpus_per_node, **self._settings() | given | overrides)

    def inside(self, **overrides):
        """An executor that has the PVC mounted, as one in a workspace would."""
        pvcs = [{"claimName": "shared", "path": str(self.pvc)}]
        return self.executor(launched_from_cluster=True, pvcs=pvcs, **overrides)

    def target_toml(self, name):
        table = {"kind": "dgx", **self._settings(), "client_secret_file": str(self._secret_file)}
        lines = [f"{key} = {json.dumps(value)}" for key, value in (table | {"nodes": 2, "gpus_per_node": 1}).items()]
        return "\n".join([f"[targets.{name}]", *lines, f'pvcs = [{{claimName = "shared", path = "{self.mount}"}}]\n'])

    def _settings(self):
        names = {"client_id": CLIENT_ID, "project_name": PROJECT, "container_image": "registry.invalid/ray:1"}
        return {"base_url": f"{self.tenant.url}/api/v1", **names, "cpus_per_node": 4, "poll_interval": 0.1}


@contextmanager
def world(folder, python, tls=None):
    """`python` stands in for the image: its folder is first on the pods' PATH."""
    made, loop = World(folder, python), asyncio.new_event_loop()
    app = web.Application(middlewares=[made.tenant.front])
    app.add_routes([*made.tenant.routes(), *ClusterApi(made.tenant).routes()])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start())
    made.tenant.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    server = threading.Thread(target=loop.run_forever, daemon=True)
    server.start()
    try:
        yield made
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        for workload in made.tenant.created:
            workload.close()
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        server.join()
        loop.close()
