"""The agent as a process."""

import functools
import logging
import os
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from nodeagent.agent.agent import Agent
from nodeagent.agent.assignment import NodeSettings
from nodeagent.agent.children import Children
from nodeagent.agent.core import Core
from nodeagent.agent.disk import GpuFile
from nodeagent.agent.host import inspect_host, interface_variables
from nodeagent.agent.identity import Identity
from nodeagent.agent.leases import default_pool
from nodeagent.agent.ledger import Ledger
from nodeagent.agent.service import AgentService
from nodeagent.agent.supervisors import Supervisors
from nodeagent.agent.uplink import Uplink
from nodeagent.config import AgentConfig
from nodeagent.daemon import Lifetime
from nodeagent.errors import RefusedError
from nodeagent.gpus.sampler import Sampler
from nodeagent.gpus.simulated import Simulation
from nodeagent.home import Home, host_name
from nodeagent.model.net import dialled_at, is_loopback, join_address
from nodeagent.model.node import Inventory
from nodeagent.statedir import Endpoints, StateDir
from nodeagent.venvs.settings import node_settings
from nodeagent.wire.server import OneToken, serve
from nodeagent.wire.v1.agent_pb2_grpc import add_AgentServicer_to_server

if TYPE_CHECKING:
    from nodeagent.agent.http import MetricsServer

log = logging.getLogger(__name__)


async def run(
    config: AgentConfig,
    state: StateDir,
    simulation: Simulation | None,
    coordinator: StateDir,
    ready_fd: int | None,
    lifeline_fd: int | None,
) -> None:
    """`coordinator` is the folder of one on this host, which is used if the config names no other."""
    lifetime = Lifetime(ready_fd, lifeline_fd)
    identity = Identity(config, state, coordinator)
    state.claim("agent")
    host = inspect_host(config.name or host_name(), config.address, simulation)
    host = replace(host, labels=config.labels)
    node = _settings(config, state, host)
    if host.warning:
        log.warning("%s", host.warning)

    async with AsyncExitStack() as stack:
        metrics_server = None if lifetime.embedded else _metrics_server(config, state)
        if metrics_server:
            stack.callback(metrics_server.close)
            host = replace(host, metrics_address=dialled_at(metrics_server.address, config.address))
        sampler = Sampler(
            simulation,
            seed=state.secret("seed"),
            node=host.name,
            deadline=config.gpu_timeout,
            faults=state.faults,
            on_xid=lambda xid: agent.on_xid(xid),
        )
        stack.push_async_callback(sampler.close)
        children = Children()
        stack.callback(children.close)
        stack.push_async_callback(lifetime.end_work)  # Before those two close, or it would report that as a failure.
        supervisors = Supervisors(node, children)
        gpu_file = GpuFile(state.path, str(simulation) if simulation else None)
        ledger = Ledger(host, _gpu_limits(config, simulation), gpu_file.load())
        core = Core(ledger, supervisors.left_behind(), state.secret("id"))
        uplink = Uplink(identity.target)
        agent: Agent = Agent(core, config, node, gpu_file, sampler, children, supervisors, uplink, lifetime)
        sample = await sampler.sample()
        if not sample.error:
            ledger.allowed(sample)
        agent.on_sample(sample)

        register = functools.partial(add_AgentServicer_to_server, AgentService(agent))
        listen = config.listen or join_address(config.address if is_loopback(config.address) else "127.0.0.1", 0)
        server, address = await serve("nodeagent.v1.Agent", register, listen, OneToken(state.secret("token")))
        stack.push_async_callback(server.stop, None)
        metrics_url = None
        if metrics_server:
            from nodeagent.agent.metrics import scraper

            await metrics_server.start(scraper(agent), identity.server_context)
            metrics_url = f"{'https' if identity.server_context else 'http'}://{host.metrics_address}/metrics"
            log.info("serving %s", metrics_url)
        state.publish(Endpoints(address, metrics=metrics_url))
        log.info("%s is serving on %s, with state in %s", host.name, address, state.path)
        agent.start()
        lifetime.spawn(identity.keep_renewing(uplink))
        await lifetime.wait()
        if lifetime.embedded:
            await agent.stop_everything()


def _metrics_server(config: AgentConfig, state: StateDir) -> "MetricsServer":
    from nodeagent.agent.http import MetricsServer  # Here, as an embedded run would wait for it at every start.

    last = state.endpoints()
    if last and last.metrics and not config.metrics_listen:
        with suppress(RefusedError):  # A scraper finds the same port after a restart, if it is still free.
            return MetricsServer(join_address(config.address, urlsplit(last.metrics).port or 0))
    return MetricsServer(config.metrics_listen or join_address(config.address, 0))


def _settings(config: AgentConfig, state: StateDir, host: Inventory) -> NodeSettings:
    home = Home.current()
    return NodeSettings(
        name=host.name,
        address=host.address,
        state_dir=str(state.path),
        cache_dir=config.cache_dir or str(home.node_cache(host.name if host.simulated else None)),
        uv_cache=str(Path(config.cache_dir, "uv") if config.cache_dir else home.uv_cache),
        ports=config.ports or default_pool(),
        simulated=host.simulated,
        warning=host.warning,
        env={**interface_variables(host.address), **config.env},
        build_settings=node_settings({**os.environ, **config.env}),
        max_log_size=config.max_log_size,
        kill_timeout=config.kill_timeout,
        keep_files=config.keep_files,
        cache_budget=config.cache_budget,
        keep_cache=config.keep_cache,
        # A node of an installed fleet never runs a job as root, whatever its config leaves out.
        run_as=config.run_as or ("submitter" if os.getuid() == 0 and (state.tls / "node.pem").exists() else None),
        labels=config.labels,
    )


def _gpu_limits(config: AgentConfig, simulation: Simulation | None) -> dict[str, str]:
    visible = None if simulation else os.environ.get("CUDA_VISIBLE_DEVICES")
    limits = {"the agent's `gpus` setting": config.gpus, "CUDA_VISIBLE_DEVICES": visible}
    return {source: entries for source, entries in limits.items() if entries is not None}
