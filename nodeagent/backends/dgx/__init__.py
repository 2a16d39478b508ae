"""Ray on DGX Cloud, through the Run:ai API."""

from nodeagent.backends.dgx.executor import DGXCloudExecutor

__all__ = ["DGXCloudExecutor"]
