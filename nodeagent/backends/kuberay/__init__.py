"""Ray jobs and clusters on Kubernetes, through the KubeRay operator."""

from nodeagent.backends.kuberay.executor import KubeRayExecutor
from nodeagent.backends.kuberay.settings import KubeRayWorkerGroup

__all__ = ["KubeRayExecutor", "KubeRayWorkerGroup"]
