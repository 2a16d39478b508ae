"""How the agent proves itself to the coordinator: by its certificate or, without TLS, by a shared token."""

import asyncio
import logging
import ssl
import time
from pathlib import Path

from nodeagent.agent.uplink import Uplink
from nodeagent.config import AgentConfig
from nodeagent.errors import NodeagentError, RefusedError, UnavailableError
from nodeagent.model.net import is_loopback, require_loopback
from nodeagent.statedir import StateDir, write_atomically
from nodeagent.textfile import read_text
from nodeagent.wire.channel import Target

log = logging.getLogger(__name__)

_RENEW_AFTER = 86_400.0  # A certificate lasts 90 days, so a host may be off for nearly as long.
_LOOK_INTERVAL = 600.0


class Identity:
    def __init__(self, config: AgentConfig, state: StateDir, local_coordinator: StateDir) -> None:
        """`local_coordinator` is the folder of one on this host, which is used if the config names no other."""
        self._config, self._local = config, local_coordinator
        self._ca, self._key, self._certificate = (state.tls / name for name in ("ca.pem", "node.key", "node.pem"))
        self.server_context: ssl.SSLContext | None = None  # For /metrics.
        if config.listen and not is_loopback(config.listen):
            raise RefusedError("--listen must be on loopback: an agent's own service is for its own host alone")
        if self._certificate.exists():
            if config.coordinator is None:
                raise RefusedError(f"{state.path} is of a node that has joined a fleet", hint="--coordinator")
            self.server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.server_context.load_cert_chain(self._certificate, self._key)
            return
        for name in ("address", "metrics_listen", "coordinator"):
            require_loopback(name, getattr(config, name), "the node has been through `nodeagent join`")
        if (config.coordinator is None) != (config.token_file is None):
            raise RefusedError("--coordinator and --token-file go together", hint="agent-token, in its state folder")

    def target(self) -> Target:
        address, token_file = self._config.coordinator, self._config.token_file
        if address and self.server_context:
            return Target(address, "", *(path.read_text() for path in (self._ca, self._key, self._certificate)))
        if address and token_file:
            token = read_text(Path(token_file)).strip()
            if not (token.isascii() and token.isalnum()):
                raise RefusedError(f"{token_file} does not hold a token")
            return Target(address, token)
        endpoints = self._local.endpoints()
        if endpoints is None or endpoints.agents is None or self._local.owner() is None:
            raise UnavailableError(f"no coordinator is running in {self._local.path}")
        return Target(endpoints.agents, self._local.secret("agent-token"))

    async def keep_renewing(self, uplink: Uplink) -> None:
        while self.server_context:
            if abs(time.time() - self._certificate.stat().st_mtime) > _RENEW_AFTER:
                try:
                    write_atomically(self._certificate, await uplink.renew_certificate(), durable=True)
                    self.server_context.load_cert_chain(self._certificate, self._key)
                    log.info("renewed this node's certificate")
                except (NodeagentError, OSError) as error:
                    log.warning("cannot renew this node's certificate, and will try again: %s", error)
            await asyncio.sleep(_LOOK_INTERVAL)
