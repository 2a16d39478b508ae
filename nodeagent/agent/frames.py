"""Messages with data in them, between the agent and its children: two lengths, the rest as JSON, then the data."""

import json
import struct

from nodeagent.model.node import Piece
from nodeagent.model.visit import Input

LENGTHS = struct.Struct("!II")


def pack(message: Piece | Input) -> bytes:
    header = json.dumps({**vars(message), "data": None}, default=vars).encode()
    return b"".join([LENGTHS.pack(len(header), len(message.data)), header, message.data])
