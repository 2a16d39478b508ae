"""What a job needs, in words."""

from nodeagent.model.spec import Shape
from nodeagent.model.units import counted, format_size, listed
from nodeagent.scheduler.request import Demand


def describe_all(demand: Demand) -> str:
    return " and ".join(describe(shape) for _, shape, _ in sorted(demand.own, key=lambda group: group[0]))


def describe(shape: Shape) -> str:
    """Such as "2 nodes with 4 GPUs each"."""
    if shape.gpus is None:
        return counted(shape.bundles, "whole node") + _filters(shape)
    holds = [counted(shape.gpus, "GPU")] if shape.gpus else []
    holds += [counted(shape.millicpus / 1000, "CPU")] if shape.millicpus else []
    holds += [f"{format_size(shape.memory_bytes)} of memory"] if shape.memory_bytes else []
    bundles = counted(shape.bundles, "node" if shape.spread else "bundle")
    return f"{bundles} with {', '.join(holds or ['1 CPU'])}{' each' if shape.bundles > 1 else ''}{_filters(shape)}"


def _filters(shape: Shape) -> str:
    parts = [f"model {shape.gpu_model}"] if shape.gpu_model else []
    parts += [f"at least {format_size(shape.gpu_memory_bytes)} a GPU"] if shape.gpu_memory_bytes else []
    parts += [listed(shape.node_labels)] if shape.node_labels else []
    parts += [f"on {listed(shape.only_nodes)}"] if shape.only_nodes else []
    parts += [f"not on {listed(shape.excluded_nodes)}"] if shape.excluded_nodes else []
    return f" ({'; '.join(parts)})" if parts else ""
