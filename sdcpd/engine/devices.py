"""ggml's devices: how much memory each has, and which tensors stay off the GPU."""

import ctypes
import platform
import sys
from collections.abc import Sequence
from typing import Literal

from sdcpd.engine.library import ggml_function, start_backend
from sdcpd.models.identity import EXPERT_TENSORS

Kind = Literal["cpu", "dedicated", "integrated"]
# By ggml's number for the type of a device. It has other types, which hold no weights.
KINDS: dict[int, Kind] = {0: "cpu", 1: "dedicated", 2: "integrated"}


class ExpertsOnCpu:
    """llama.cpp's list of tensors that stay off the GPU. `address` is good while this exists."""

    def __init__(self, layers: Sequence[int]) -> None:
        numbers = "|".join(map(str, layers))
        self._pattern = ctypes.create_string_buffer(
            rf"^blk\.({numbers})\.{EXPERT_TENSORS}".encode()
        )
        cpu = ggml_function("backend_cpu_buffer_type", ctypes.c_void_p)()
        # Pairs of a pattern and a type of buffer, of which an empty one is the last.
        self._pairs = (ctypes.c_void_p * 4)(ctypes.addressof(self._pattern), cpu)
        self.address = ctypes.addressof(self._pairs)


def list_devices() -> list[tuple[Kind, int, int]]:
    """Lists each device's kind, free bytes and total bytes.

    This leaves a context on every GPU, so only a process that is about to end should call it.
    """
    start_backend()
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    # ggml calls the GPU of Apple's processors dedicated, but it has no memory of its own.
    is_unified = sys.platform == "darwin" and platform.machine() == "arm64"
    devices = []
    for index in range(ggml_function("backend_dev_count", size)()):
        device = ggml_function("backend_dev_get", pointer, size)(index)
        if kind := KINDS.get(ggml_function("backend_dev_type", ctypes.c_int, pointer)(device)):
            free, total = size(), size()
            ask = ggml_function("backend_dev_memory", None, pointer, pointer, pointer)
            ask(device, ctypes.byref(free), ctypes.byref(total))
            kind = "integrated" if kind == "dedicated" and is_unified else kind
            devices.append((kind, free.value, total.value))
    return devices
