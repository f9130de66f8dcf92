"""Finds out how much memory the GPUs have free."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sdcpd.errors import UserError
from sdcpd.planning.probing import Device, ask_probe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuMemory:
    """The memory of all the devices among which llama.cpp would divide a model."""

    free_bytes: int
    total_bytes: int
    num_devices: int = 1
    # Whether it is the machine's own memory.
    is_integrated: bool = False

    def with_freed(self, num_bytes: int) -> "GpuMemory":
        return replace(self, free_bytes=min(self.total_bytes, self.free_bytes + num_bytes))


def ask_gpu_memory() -> GpuMemory | None:
    """Asks a probe for the GPUs' memory, and returns None if none of them says."""
    try:
        return gpu_memory_of(ask_probe("devices"))
    except UserError as error:
        log.warning("The GPU's free memory is unknown, so nothing is fitted to it: %s", error)
        return None


def gpu_memory_of(devices: Sequence[Device]) -> GpuMemory | None:
    """Adds up the GPUs that llama.cpp uses: the integrated ones only where there are no others."""
    for kind in ("dedicated", "integrated"):
        if used := [device for device in devices if device.kind == kind]:
            free_bytes = sum(device.free_bytes for device in used)
            total_bytes = sum(device.total_bytes for device in used)
            gpu = GpuMemory(free_bytes, total_bytes, len(used), kind == "integrated")
            return gpu if total_bytes else None
    return None
