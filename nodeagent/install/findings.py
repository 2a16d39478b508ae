"""What a new agent found on its host."""

from collections import Counter

import grpc

from nodeagent.errors import UnavailableError
from nodeagent.model.node import Inventory
from nodeagent.model.units import counted
from nodeagent.statedir import StateDir
from nodeagent.wire.channel import CHANNEL_OPTIONS, bearer
from nodeagent.wire.convert import from_wire
from nodeagent.wire.v1.agent_pb2 import GetInventoryRequest
from nodeagent.wire.v1.agent_pb2_grpc import AgentStub


def inventory(state: StateDir) -> Inventory:
    endpoints = state.endpoints()
    assert endpoints is not None, "an agent says where it listens before it connects"
    with grpc.insecure_channel(endpoints.grpc, CHANNEL_OPTIONS) as channel:
        try:
            response = AgentStub(channel).GetInventory(GetInventoryRequest(), 30, bearer(state.secret("token")))
        except grpc.RpcError:
            raise UnavailableError(f"the agent has joined, but does not answer on {endpoints.grpc}") from None
    return from_wire(Inventory, response.inventory)


def summary(node: Inventory) -> str:
    models = Counter(gpu.model for gpu in node.gpus)
    found = [f"{counted(n, 'simulated GPU' if node.simulated else 'GPU')} ({model})" for model, n in models.items()]
    found = found or ["no GPU"]
    found.append(f"driver {node.driver_version}" if node.driver_version else "no NVIDIA driver")
    found += [counted(node.millicpus // 1000, "CPU"), f"{node.memory_bytes / 2**30:.0f} GiB of memory"]
    return f"{node.name} has joined from {node.address}, with {', '.join(found)}"


def troubles(node: Inventory) -> list[str]:
    unusable = (f"GPU {gpu.index}: {gpu.unusable}" for gpu in node.gpus if gpu.unusable)
    return [each for each in (node.problem, node.low_disk, node.unhealthy, node.warning, *unusable) if each]
