import pytest


@pytest.fixture
def idle(fleet):
    """A running job of two ranks, on different nodes, that do nothing."""
    return fleet.running("--nodes", 2, "--gpus-per-node", 1, "--env", "OWN=job's", "--", "sleep", 600)


@pytest.fixture
def prompt():
    """A command for a shell whose prompt is "ready> "."""
    return ["env", "PS1=ready> ", "HISTFILE=", "bash", "--norc"]
