"""The coordinator as a process."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import grpc

from nodeagent.config import CoordinatorConfig
from nodeagent.coordinator.access import Access
from nodeagent.coordinator.attendance import Attendance
from nodeagent.coordinator.audit import AuditLog
from nodeagent.coordinator.control import ControlService
from nodeagent.coordinator.enrolment import Enrolment
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.housekeeping import keep_house
from nodeagent.coordinator.keyring import Keyring
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.coordinator.overview import Overviews
from nodeagent.coordinator.service import CoordinatorService
from nodeagent.coordinator.snapshots import Snapshots
from nodeagent.coordinator.store import DATABASE, Store
from nodeagent.daemon import Lifetime
from nodeagent.errors import RefusedError
from nodeagent.home import on_a_network_filesystem, user_name
from nodeagent.model.net import dialled_at, require_loopback
from nodeagent.statedir import Endpoints, StateDir
from nodeagent.wire.server import Guard, OneToken, serve
from nodeagent.wire.tls import pin_of
from nodeagent.wire.v1.control_pb2_grpc import add_ControlServicer_to_server
from nodeagent.wire.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server

if TYPE_CHECKING:
    from nodeagent.coordinator.authority import Authority

log = logging.getLogger(__name__)


async def run(config: CoordinatorConfig, state: StateDir, ready_fd: int | None, lifeline_fd: int | None) -> None:
    lifetime = Lifetime(ready_fd, lifeline_fd)
    authority = _prepare(config, state, lifetime.embedded)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(state.path / DATABASE)))
        snapshots = Snapshots(state.path / "snapshots", config.max_snapshot_size)
        settings = FleetSettings(
            config.env, config.output_root, config.node_timeout, config.max_jobs_per_user, config.limits
        )
        fleet = Fleet(store, snapshots, settings, config.min_free_disk, lifetime.crash)
        stack.callback(fleet.stop)
        stack.callback(lifetime.spawn(keep_house(fleet, config)).cancel)
        keyring = Keyring(store, user_name(), state.secret("token"), pin_of(authority.certificate) if authority else "")
        audit = stack.enter_context(closing(AuditLog(state.path / "audit.log")))
        access = Access(keyring, audit, config.max_request_rate)
        overviews = Overviews(fleet)
        enrolment = Enrolment(keyring, authority) if authority else None

        async def serve_grpc(service: str, register: Callable[[grpc.aio.Server], None], guard: Guard, at: str) -> str:
            tls = authority.grpc_credentials(for_nodes=guard is enrolment) if authority else None
            server, address = await serve(f"nodeagent.v1.{service}", register, at, guard, tls)
            stack.push_async_callback(server.stop, None)
            return address

        async def serve_http(at: str) -> str:
            # Imported here, as an embedded run would wait for aiohttp at every start.
            from nodeagent.coordinator import http, metrics
            from nodeagent.coordinator.ray_jobs.api import RayJobs
            from nodeagent.coordinator.web.routes import Page

            ray_jobs = RayJobs(fleet, store, state.path / "ray-jobs", config.defaults)
            routes = [*metrics.routes(fleet), *ray_jobs.routes(), *Page(fleet, overviews).routes()]
            server, address = await http.serve(routes, at, access, authority.http_context() if authority else None)
            stack.push_async_callback(server.cleanup)
            return f"{'https' if authority else 'http'}://{dialled_at(address, config.address)}"

        last, url = state.endpoints() or Endpoints(""), None
        if not lifetime.embedded:
            url = await _listen(serve_http, config.http_listen, last.url)
        control = partial(add_ControlServicer_to_server, ControlService(fleet, enrolment))
        guard = enrolment or OneToken(state.secret("agent-token"))
        agents = await _listen(partial(serve_grpc, "Control", control, guard), config.agent_listen, last.agents)
        if enrolment:
            enrolment.port = int(agents.rpartition(":")[2])
        attendance = Attendance(fleet, config.tty_timeout)
        service = CoordinatorService(fleet, keyring, enrolment, overviews, attendance, config.defaults, url or "")
        register = partial(add_CoordinatorServicer_to_server, service)
        users = await _listen(partial(serve_grpc, "Coordinator", register, access), config.listen, last.grpc)
        service.address = dialled_at(users, config.address)

        state.publish(Endpoints(dialled_at(users), dialled_at(agents), url, metrics=url and f"{url}/metrics"))
        log.info("serving users on %s and agents on %s, with state in %s", users, agents, state.path)
        if url:
            log.info("serving /metrics, /web/ and Ray's Jobs API on %s", url)
        lifetime.ready()
        await lifetime.wait()


def _prepare(config: CoordinatorConfig, state: StateDir, embedded: bool) -> "Authority | None":
    if config.address is None:
        for name in ("listen", "agent_listen", "http_listen"):
            require_loopback(name, getattr(config, name), "the coordinator has an `address`, as `nodeagent init` sets")
    if on_a_network_filesystem(state.path) and not embedded:  # Whose database no other process ever opens.
        message = f"{state.path} is on a network filesystem, where SQLite's locks and journal are not safe"
        raise RefusedError(message, hint="a --state-dir, or a NODEAGENT_HOME, on a local disk")
    state.claim("coordinator")
    if config.address is None:
        if (state.tls / "ca.pem").exists():
            raise RefusedError(f"{state.path} is of a fleet with TLS", hint="its config, which has its `address`")
        return None
    from nodeagent.coordinator.authority import Authority  # Likewise for cryptography.

    return Authority(state.tls, config.address)


async def _listen(start: Callable[[str], Awaitable[str]], chosen: str | None, last: str | None) -> str:
    if last and not chosen:
        with suppress(RefusedError):  # Clients that outlive a restart find the same port, if it is still free.
            return await start(f"127.0.0.1:{last.rpartition(':')[2]}")
    return await start(chosen or "127.0.0.1:0")
