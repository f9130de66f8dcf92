"""Times the kernels' inner loops on memory of its own, with no model."""

import contextlib
import ctypes
import mmap
import sys

from sdcpd.config.tuning import Tuning
from sdcpd.engine.kernels.binary import open_library, tune

# As a scale, two of these make an ordinary float16. Subnormal numbers would be slower.
FILLER = 0x11
# A matrix takes less than this beyond its weights, to fill its last panels, streams and page.
PADDING_BYTES = 1 << 19


class Stopwatch:
    """Each timing sets the process's tuning, takes the next part of the memory, and gives seconds.

    The memory should be larger than the processor's caches, so that no part is still in them when
    its turn comes again.
    """

    def __init__(self, variant: str, threads: int, num_bytes: int) -> None:
        self._library = open_library(variant)
        self._threads = threads
        self._memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Packed weights have huge pages too, unless Linux was built without them.
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ctypes.memset(self._address, FILLER, num_bytes)
        self._offset = 0

    def read(self, tuning: Tuning, num_bytes: int) -> float:
        """Times a plain read, which does no arithmetic."""
        tune(self._library, tuning)
        start = self._next_part(num_bytes)
        return int(self._library.sdcpd_time_read(start, num_bytes, self._threads)) / 1e9

    def matmul(
        self, tuning: Tuning, kind: int, num_weights: int, bits: float, rows: int, repeats: int = 1
    ) -> float:
        """Times a matrix of the ggml type `kind`, which packs a weight in at most `bits`."""
        tune(self._library, tuning)
        num_bytes = int(num_weights * bits / 8) + PADDING_BYTES
        start = self._next_part(num_bytes)
        elapsed_ns: int = self._library.sdcpd_time_matmul(
            kind, start, num_bytes, num_weights, rows, repeats, self._threads
        )
        if elapsed_ns < 0:
            raise MemoryError
        return elapsed_ns / 1e9

    def waking(self) -> float:
        """Times how long a thread that sleeps at a barrier takes to run again."""
        tune(self._library, Tuning(spin_us=0))
        return int(self._library.sdcpd_time_waking()) / 1e9

    def _next_part(self, num_bytes: int) -> int:
        if num_bytes > len(self._memory):
            raise MemoryError
        start = self._offset if self._offset + num_bytes <= len(self._memory) else 0
        self._offset = start + num_bytes + -num_bytes % mmap.PAGESIZE
        return self._address + start
