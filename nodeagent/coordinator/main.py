"""The coordinator as a process."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

import grpc

from nodeagent.config import CoordinatorConfig
from nodeagent.coordinator.control import ControlService
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.housekeeping import keep_house
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.coordinator.service import CoordinatorService
from nodeagent.coordinator.snapshots import Snapshots
from nodeagent.coordinator.store import DATABASE, Store
from nodeagent.daemon import Lifetime
from nodeagent.errors import RefusedError
from nodeagent.home import user_name
from nodeagent.statedir import Endpoints, StateDir
from nodeagent.wire.server import serve
from nodeagent.wire.v1.control_pb2_grpc import add_ControlServicer_to_server
from nodeagent.wire.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server

log = logging.getLogger(__name__)


async def run(config: CoordinatorConfig, state: StateDir, ready_fd: int | None, lifeline_fd: int | None) -> None:
    lifetime = Lifetime(ready_fd, lifeline_fd)
    state.claim("coordinator")
    async with AsyncExitStack() as stack:
        store = Store(state.path / DATABASE)
        stack.callback(store.close)
        snapshots = Snapshots(state.path / "snapshots", config.max_snapshot_size)
        settings = FleetSettings(config.env, config.output_root, config.node_timeout)
        fleet = Fleet(store, snapshots, settings, config.min_free_disk, lifetime.crash)
        stack.callback(fleet.stop)
        stack.callback(lifetime.spawn(keep_house(fleet, config)).cancel)

        async def serve_grpc(service: str, register: Callable[[grpc.aio.Server], None], token: str, at: str) -> str:
            server, address = await serve(f"nodeagent.v1.{service}", register, at, state.secret(token))
            stack.push_async_callback(server.stop, None)
            return address

        async def serve_http(at: str) -> str:
            # Imported here, as an embedded run would wait for aiohttp at every start.
            from nodeagent.coordinator import http, metrics
            from nodeagent.coordinator.ray_jobs.api import RayJobs

            ray_jobs = RayJobs(fleet, store, state.path / "ray-jobs", config.defaults, user_name())
            server, address = await http.serve([*metrics.routes(fleet), *ray_jobs.routes()], at, state.secret("token"))
            stack.push_async_callback(server.cleanup)
            return f"http://{address}"

        last, url = state.endpoints() or Endpoints(""), None
        if not lifetime.embedded:
            url = await _listen(serve_http, config.http_listen, last.url and last.url.removeprefix("http://"))
        service = CoordinatorService(fleet, config.defaults, user_name(), url or "")
        users = partial(serve_grpc, "Coordinator", partial(add_CoordinatorServicer_to_server, service), "token")
        control = ControlService(fleet)
        agents = partial(serve_grpc, "Control", partial(add_ControlServicer_to_server, control), "agent-token")
        endpoints = Endpoints(
            grpc=await _listen(users, config.listen, last.grpc),
            agents=await _listen(agents, config.agent_listen, last.agents),
            url=url,
            metrics=url and f"{url}/metrics",
        )
        state.publish(endpoints)
        log.info("serving users on %s and agents on %s, with state in %s", endpoints.grpc, endpoints.agents, state.path)
        if url:
            log.info("serving /metrics and Ray's Jobs API on %s", url)
        lifetime.ready()
        await lifetime.wait()


async def _listen(start: Callable[[str], Awaitable[str]], chosen: str | None, last: str | None) -> str:
    if last and not chosen:
        with suppress(RefusedError):  # Clients that outlive a restart find the same port, if it is still free.
            return await start(last)
    return await start(chosen or "127.0.0.1:0")
