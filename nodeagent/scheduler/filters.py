"""Which nodes and which GPUs a worker group accepts."""

import fnmatch
import re
from collections.abc import Mapping
from functools import lru_cache

from nodeagent.model.gpu import Gpu
from nodeagent.model.spec import Shape

_GIB = 1 << 30


def suits_node(shape: Shape, name: str, labels: Mapping[str, str]) -> bool:
    if shape.only_nodes and not _any_of(shape.only_nodes).match(name):
        return False
    if shape.excluded_nodes and _any_of(shape.excluded_nodes).match(name):
        return False
    if not shape.node_labels:
        return True
    has = {f"{label}={value}".casefold() for label, value in labels.items()}
    return all(label.casefold() in has for label in shape.node_labels)


def suits_gpu(shape: Shape, gpu: Gpu) -> bool:
    if shape.gpu_memory_bytes and nominal_memory(gpu) < shape.gpu_memory_bytes:
        return False
    return shape.gpu_model is None or _is_model(shape.gpu_model, gpu.model)


def nominal_memory(gpu: Gpu) -> int:
    """Rounded up to whole GiB, as it is sold: an H100 "80GB" reports 79.6."""
    return -(-gpu.memory_bytes // _GIB) * _GIB


@lru_cache(1024)
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)), re.IGNORECASE)


@lru_cache(1024)
def _is_model(asked: str, model: str) -> bool:
    """By whole words, so that "a10" is no A100. Neighbours may be run together, as in "rtx4090"."""
    words = _words(model)
    runs = {"".join(words[first : last + 1]) for last in range(len(words)) for first in range(last + 1)}
    return any(wanted and runs.issuperset(wanted) for wanted in map(_words, asked.split(",")))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
