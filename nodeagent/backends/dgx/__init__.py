"""Ray on DGX Cloud, through the Run:ai API."""

from nodeagent.backends.executor import needs_extra

with needs_extra("dgx"):
    from nodeagent.backends.dgx.executor import DGXCloudExecutor

__all__ = ["DGXCloudExecutor"]
