"""A local fleet, in the form in which the contract takes a backend."""

from contextlib import contextmanager

import pytest

from nodeagent import FleetExecutor
from tests.support.shell import Shell


class World:
    def executor(self, nodes=2, gpus_per_node=1, **overrides):
        return FleetExecutor(nodes=nodes, gpus_per_node=gpus_per_node, **overrides)

    def target_toml(self, name):
        return f'[targets.{name}]\nkind = "fleet"\nnodes = 2\ngpus_per_node = 1\n'


@contextmanager
def world(folder, python):
    """Jobs without a venv of their own run in the agents' Python, which is the tests'."""
    shell = Shell(folder / "home", folder)
    shell.configure(f'[agent]\ncache_dir = "{shell.home}/cache"')  # One for both nodes, to build each venv once.
    shell.up("--simulate", "2x4")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NODEAGENT_HOME", str(shell.home))
            yield World()
    finally:
        shell("local", "down")
