"""Finds out how much memory the GPUs have free.

To ask a GPU is to create a context on it, which holds hundreds of megabytes until the process ends.
So a child asks, and ends.
"""

import logging
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from sdcpd.engine.devices import Device

COMMAND = (sys.executable, "-P", "-m", "sdcpd.engine.devices")
# A driver that has gone to sleep takes seconds to wake.
ANSWER_LIMIT_S = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuMemory:
    """Of all the devices among which llama.cpp would divide a model."""

    free_bytes: int
    total_bytes: int
    num_devices: int = 1
    # Whether it is the machine's own memory.
    is_integrated: bool = False

    def with_freed(self, num_bytes: int) -> "GpuMemory":
        return replace(self, free_bytes=min(self.total_bytes, self.free_bytes + num_bytes))


def ask_gpu_memory() -> GpuMemory | None:
    """None if no GPU says."""
    try:
        return gpu_memory_of(ask_devices())
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        log.warning("The GPU's free memory is unknown, so nothing is fitted to it: %s", error)
        return None


def ask_devices() -> list[Device]:
    done = subprocess.run(
        COMMAND, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_LIMIT_S, check=True
    )
    # A driver may print lines of its own first.
    return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=list[Device])


def gpu_memory_of(devices: Sequence[Device]) -> GpuMemory | None:
    """llama.cpp uses integrated GPUs only where there are no others."""
    for kind in ("dedicated", "integrated"):
        if used := [device for device in devices if device.kind == kind]:
            free_bytes = sum(device.free_bytes for device in used)
            total_bytes = sum(device.total_bytes for device in used)
            gpu = GpuMemory(free_bytes, total_bytes, len(used), kind == "integrated")
            return gpu if total_bytes else None
    return None
