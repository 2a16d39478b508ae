"""A child of the agent that reads or clears away jobs' logs, files and venvs, so that the agent itself never does."""

import struct
from dataclasses import dataclass

from nodeagent.agent.assignment import NodeSettings
from nodeagent.model.node import Query

# Each piece of the answer: these two lengths, the piece as JSON without its data, then the data.
FRAME = struct.Struct("!II")


@dataclass(frozen=True)
class Errand:
    """One line on stdin. When stdin then closes, the attempt has ended, and there is nothing more to follow."""

    query: Query
    node: NodeSettings
    sweep: bool = False  # In place of the query: remove what is past its age or its budget.
