"""A fleet with TLS on loopback: a coordinator, and simulated nodes that have joined it."""

import json
import os

import pytest

from nodeagent import Client
from nodeagent.client.enrol import enrol
from nodeagent.client.locating import in_folder
from nodeagent.statedir import StateDir
from tests.support.shell import Shell
from tests.support.waiting import until


class SecureFleet:
    """`admin` is a client. Its agents are not root, so they run every job as themselves."""

    def __init__(self, folder):
        self.folder, self.shell = folder, Shell(folder / "home", folder / "project")
        self._nodes = Shell(self.shell.home, self.shell.cwd)
        if os.getuid() == 0:
            self._nodes.program[:0] = ["unshare", "--map-user=1000", "--map-group=1000"]
        self.state = StateDir(folder / "coordinator")
        self.start_coordinator()
        self.admin = Client(_locate=in_folder(self.state))
        self.ca = (self.state.tls / "ca.pem").read_text()

    @property
    def endpoints(self):
        return self.state.endpoints()

    def start_coordinator(self, **options):
        ready, tell = os.pipe()
        flags = ["--address", "127.0.0.1", "--state-dir", self.state.path, "--ready-fd", tell]
        with (self.folder / "coordinator.log").open("a") as log:
            self.coordinator = self.shell.start("coordinator", *flags, pass_fds=[tell], stderr=log, **options)
        os.close(tell)
        with open(ready) as pipe:
            assert pipe.read(), (self.folder / "coordinator.log").read_text()

    def enrol(self, name):
        """The node's state folder."""
        made, state = self.admin.create_token("join"), StateDir(self.folder / name)
        enrol(made.address, made.token, name, state)
        return state

    def start_agent(self, name, *flags, state=None, simulate="1x2", **options):
        identity = ["--name", name, "--simulate", simulate, "--state-dir", (state or self.enrol(name)).path]
        with (self.folder / f"{name}.log").open("a") as log:
            options = {"stderr": log, **options}
            return self._nodes.start("agent", *identity, "--coordinator", self.endpoints.agents, *flags, **options)

    def join(self, name, *flags, **options):
        agent = self.start_agent(name, *flags, **options)
        until(lambda: agent.poll() or any(node.name == name and node.state == "ready" for node in self.admin.nodes()))
        assert agent.poll() is None, (self.folder / f"{name}.log").read_text()
        return agent

    def variables(self, role, user=None):
        """Those that make a command that user's."""
        made = self.admin.create_token(role, user=user)
        return {"NODEAGENT_COORDINATOR": made.address, "NODEAGENT_TOKEN": made.token}

    def audit_log(self):
        return [json.loads(line) for line in (self.state.path / "audit.log").read_text().splitlines()]

    def close(self):
        for job in [self.admin.cancel(job) for job in self.admin.jobs()]:
            self.admin.wait(job, timeout=60)
        self.admin.close()
        self._nodes.close()
        self.shell.close()


@pytest.fixture
def secure(tmp_path):
    fleet = SecureFleet(tmp_path)
    yield fleet
    fleet.close()
