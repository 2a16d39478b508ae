"""The local fleet, which runs in the background."""

import re
from collections.abc import Callable
from contextlib import suppress

from nodeagent.client.client import Client
from nodeagent.client.daemons import Layout, locked, terminate
from nodeagent.client.locating import in_folder, local_coordinator
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError
from nodeagent.gpus.simulated import Simulation
from nodeagent.home import Home
from nodeagent.model import codec
from nodeagent.model.tables import closest
from nodeagent.statedir import write_atomically

_REJOIN_TIME = 5.0  # By then, an agent that lives has found a restarted coordinator.


class LocalFleet:
    def __init__(self) -> None:
        self.folder = Home.current().local_fleet
        self._record = self.folder / "layout.json"

    def layout(self) -> Layout | None:
        """None unless it has been brought up, and not taken down since."""
        return codec.loads(Layout, self._record.read_text()) if self._record.exists() else None

    def up(self, simulate: str | None) -> Layout:
        with locked(self.folder):
            layout = self.layout() or Layout.of(simulate)
            if simulate is not None and Layout.of(simulate).simulate != layout.simulate:
                running = f"with --simulate {layout.simulate}" if layout.simulate else "on this host's real GPUs"
                raise RefusedError(f"the local fleet is already up {running}", hint="nodeagent local down")
            layout.start_missing(self.folder)
            write_atomically(self._record, codec.dumps(layout), durable=True)
        return layout

    def client(self) -> Client:
        return Client(_locate=in_folder(local_coordinator()))

    def fault(self, target: str, kind: str) -> None:
        from nodeagent.gpus.faults import inject

        if (layout := self.layout()) is None or layout.simulate is None:
            raise RefusedError("no simulated local fleet is up", hint="nodeagent local up --simulate 2x4")
        agents = {agent.name: agent for agent in layout.agents(self.folder)}
        node, _, gpu = (part.strip() for part in target.partition(":"))
        if not re.fullmatch("[0-9]{1,9}", gpu):
            raise RefusedError(f"{target[:80]!r} is not NODE:GPU", hint="sim-0:0")
        if node not in agents:
            raise NotFoundError(f"there is no node {node[:80]!r}", hint=closest(node, agents))
        inject(agents[node].state.faults, int(gpu), kind, Simulation.parse(layout.simulate))

    def down(self, progress: Callable[[str], None]) -> bool:
        """Says whether it was up. Jobs' history, logs and outputs stay for the next `up`, whose nodes may be others."""
        from nodeagent.coordinator.store import DATABASE, Store

        with locked(self.folder):
            if (layout := self.layout()) is None:
                return False
            try:
                layout.start_missing(self.folder)  # Jobs outlive dead daemons, and only live ones can stop them.
                self._cancel_jobs(progress)
            except NodeagentError as error:
                progress(f"warning: any jobs are left running, because {error.message}")
            coordinator = layout.coordinator(self.folder)
            terminate([*layout.agents(self.folder), coordinator])
            store = Store(coordinator.state.path / DATABASE)
            store.forget_nodes()
            store.close()
            coordinator.state.retract()
            self._record.unlink()
        return True

    def _cancel_jobs(self, progress: Callable[[str], None]) -> None:
        with self.client() as client:
            jobs = client.jobs()
            for job in reversed(jobs):  # The queue first, or each cancel would start the next job.
                progress(f"cancelling job {client.cancel(job).id}")
            for job in jobs:
                if offline := _wait_unless_offline(client, job.id):
                    progress(f"warning: job {job.id} cannot be stopped on {offline}, whose agent is offline")


def _wait_unless_offline(client: Client, job: str) -> str | None:
    """Returns when the job has ended, or with the name of a node that it would wait for in vain."""
    while True:
        with suppress(TimeoutError):
            client.wait(job, timeout=_REJOIN_TIME)
            return None
        offline = {node.name for node in client.nodes() if node.state == "unreachable"}
        if needed := offline & {node.name for node in client.status(job).nodes}:
            return min(needed)
