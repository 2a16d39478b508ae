"""Our side: a fleet as it is installed, with TLS and durable commits, and with simulated GPUs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.bench import run
from nodeagent import Client
from tests.support.secure import SecureFleet


@dataclass(frozen=True)
class Fleet:
    client: Client  # A member's, and connected.
    project: Path  # The folder that jobs are submitted from. It starts empty.
    agents: list[int]  # Their pids.
    daemons: SecureFleet

    def cli(self, *arguments: object) -> str:
        return run("nodeagent", *arguments, cwd=self.project)


@contextmanager
def secure_fleet(folder: Path, nodes: int = 2, gpus: int = 4) -> Iterator[Fleet]:
    """This process, and whatever it starts, is logged in to it as a member."""
    with closing(SecureFleet(folder)) as daemons:
        agents = [
            daemons.join(f"sim-{number}", "--address", f"127.0.0.{number + 2}", simulate=f"{nodes}x{gpus}")
            for number in range(nodes)
        ]
        os.environ["NODEAGENT_HOME"] = str(folder / "member")
        made = daemons.admin.create_token("member", user="member")
        run("nodeagent", "login", made.address, input=made.token)
        with Client() as client:
            yield Fleet(client, daemons.shell.cwd, [agent.pid for agent in agents], daemons)
