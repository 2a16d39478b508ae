"""What real and simulated GPUs have in common."""

from typing import Protocol

from nodeagent.model.gpu import GpuSample, Xid

DRIVER_MISMATCH = "the NVIDIA driver and its library differ in version, as after an upgrade; drain, then reboot"


class GpuReader(Protocol):
    def read(self) -> GpuSample:
        """Every GPU that is not lost, in order of index, each with one reading. Faults are reported, not raised.

        It may block for ever, so only the sampler's child process calls it.
        """


class GpuListener(Protocol):
    """Hears what happens between samples."""

    def xid(self, xid: Xid) -> None: ...

    def suspect(self) -> None:
        """Something may be wrong, and only a sample can tell what."""
