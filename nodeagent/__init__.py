"""nodeagent turns plain GPU hosts into one training cluster.

The names below are the whole public library. Each is imported on first use: a job's venv has Ray and no gRPC client,
and the CLI must start quickly.
"""

TYPE_CHECKING = False  # `typing` itself is slow to import.
if TYPE_CHECKING:
    from nodeagent.backends.api import RayCluster as RayCluster
    from nodeagent.backends.api import RayJob as RayJob
    from nodeagent.backends.dgx import DGXCloudExecutor as DGXCloudExecutor
    from nodeagent.backends.executor import RayStatus as RayStatus
    from nodeagent.backends.fleet import FleetExecutor as FleetExecutor
    from nodeagent.backends.kuberay import KubeRayExecutor as KubeRayExecutor
    from nodeagent.backends.kuberay import KubeRayWorkerGroup as KubeRayWorkerGroup
    from nodeagent.client.client import Client as Client
    from nodeagent.errors import NodeagentError as NodeagentError
    from nodeagent.errors import NotFoundError as NotFoundError
    from nodeagent.errors import RefusedError as RefusedError
    from nodeagent.errors import UnavailableError as UnavailableError
    from nodeagent.model.status import JobState as JobState
    from nodeagent.model.status import JobStatus as JobStatus
    from nodeagent.workers import MultiWorkerFuture as MultiWorkerFuture
    from nodeagent.workers import NamedSharding as NamedSharding
    from nodeagent.workers import ResourceInsufficientError as ResourceInsufficientError
    from nodeagent.workers import Venv as Venv
    from nodeagent.workers import VirtualCluster as VirtualCluster
    from nodeagent.workers import WorkerBuilder as WorkerBuilder
    from nodeagent.workers import WorkerError as WorkerError
    from nodeagent.workers import WorkerGroup as WorkerGroup
    from nodeagent.workers import init_ray as init_ray

_EXPORTS = {
    "nodeagent.backends.api": ("RayCluster", "RayJob"),
    "nodeagent.backends.dgx": ("DGXCloudExecutor",),
    "nodeagent.backends.executor": ("RayStatus",),
    "nodeagent.backends.fleet": ("FleetExecutor",),
    "nodeagent.backends.kuberay": ("KubeRayExecutor", "KubeRayWorkerGroup"),
    "nodeagent.client.client": ("Client",),
    "nodeagent.errors": ("NodeagentError", "NotFoundError", "RefusedError", "UnavailableError"),
    "nodeagent.model.status": ("JobState", "JobStatus"),
    "nodeagent.workers": (
        "MultiWorkerFuture",
        "NamedSharding",
        "ResourceInsufficientError",
        "Venv",
        "VirtualCluster",
        "WorkerBuilder",
        "WorkerError",
        "WorkerGroup",
        "init_ray",
    ),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
