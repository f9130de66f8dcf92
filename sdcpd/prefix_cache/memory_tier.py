"""Saved KV in shared memory: equal pages of one unnamed file that local workers read directly.

Only the `serve` process writes. It uses write calls, not a mapping, so memory that runs out is an
error to handle and never a bus error.
"""

import math
import os
from collections.abc import Sequence

from sdcpd.objects.shared_memory import create_nameless_file

PAGE_BYTES = 128 << 10


def _num_pages(size: int) -> int:
    return math.ceil(size / PAGE_BYTES)


def read_pages(descriptor: int, pages: Sequence[int], size: int) -> bytearray:
    """Returns the `size` bytes of a block that lies in these pages of the tier's file."""
    data = bytearray(size)
    view = memoryview(data)
    for start, page in zip(range(0, size, PAGE_BYTES), pages, strict=False):
        os.preadv(descriptor, [view[start : start + PAGE_BYTES]], page * PAGE_BYTES)
    return data


class MemoryTier:
    """Holds blocks' bytes within a budget. Each page is either free or part of exactly one block.

    It evicts nothing by itself: the caller makes room before it writes.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes // PAGE_BYTES * PAGE_BYTES
        self.pages: dict[str, tuple[int, ...]] = {}
        self.descriptor = create_nameless_file("kv", 0)
        # The lowest go first, so that the file grows only as far as it must.
        self._free = list(reversed(range(self.budget_bytes // PAGE_BYTES)))

    def __contains__(self, name: str) -> bool:
        return name in self.pages

    def __len__(self) -> int:
        return len(self.pages)

    @property
    def used_bytes(self) -> int:
        return self.budget_bytes - len(self._free) * PAGE_BYTES

    def has_room(self, size: int) -> bool:
        return _num_pages(size) <= len(self._free)

    def write(self, name: str, data: bytes | bytearray) -> None:
        pages = tuple(self._free.pop() for _ in range(_num_pages(len(data))))
        self.pages[name] = pages
        try:
            for index, page in enumerate(pages):
                part = memoryview(data)[index * PAGE_BYTES : (index + 1) * PAGE_BYTES]
                if os.pwrite(self.descriptor, part, page * PAGE_BYTES) < len(part):
                    raise OSError("there is no room")
        except OSError:
            self.drop(name)
            raise

    def read(self, name: str, size: int) -> bytearray:
        return read_pages(self.descriptor, self.pages[name], size)

    def drop(self, name: str) -> None:
        if name not in self:
            return
        self._free += reversed(self.pages.pop(name))
        if not self.pages:
            os.ftruncate(self.descriptor, 0)
            self._free.sort(reverse=True)

    def close(self) -> None:
        os.close(self.descriptor)
