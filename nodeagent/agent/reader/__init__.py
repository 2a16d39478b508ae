"""A child of the agent that reads or clears away jobs' logs, files and venvs, so that the agent itself never does."""

from dataclasses import dataclass

from nodeagent.agent.assignment import NodeSettings
from nodeagent.model.node import Query


@dataclass(frozen=True)
class Errand:
    """One line on stdin. When stdin then closes, the attempt has ended, and there is nothing more to follow."""

    query: Query
    node: NodeSettings
    sweep: bool = False  # In place of the query: remove what is past its age or its budget.
