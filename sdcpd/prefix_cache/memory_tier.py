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


def _write_pages(descriptor: int, pages: Sequence[int], data: bytes) -> None:
    for index, page in enumerate(pages):
        part = memoryview(data)[index * PAGE_BYTES : (index + 1) * PAGE_BYTES]
        if os.pwrite(descriptor, part, page * PAGE_BYTES) < len(part):
            raise OSError("there is no room")


class MemoryTier:
    """Holds blocks' bytes within a budget. Each page is either free or part of exactly one block.

    It evicts nothing by itself: the caller makes room before it writes. Unless `is_shared`, there
    is no file: the pages are this process's own, and workers ask for a block's bytes.
    """

    def __init__(self, budget_bytes: int, is_shared: bool = True) -> None:
        self.budget_bytes = budget_bytes // PAGE_BYTES * PAGE_BYTES
        self.pages: dict[str, tuple[int, ...]] = {}
        self.descriptor = create_nameless_file("kv", 0) if is_shared else None
        self._unshared: dict[str, bytes] = {}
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

    def write(self, name: str, data: bytes) -> None:
        pages = tuple(self._free.pop() for _ in range(_num_pages(len(data))))
        try:
            if self.descriptor is None:
                self._unshared[name] = data
            else:
                _write_pages(self.descriptor, pages, data)
        except OSError:
            self._release(pages)
            raise
        # Another thread may hand these to a reader as soon as they are listed.
        self.pages[name] = pages

    def read(self, name: str, size: int) -> bytes:
        if self.descriptor is None:
            return self._unshared[name]
        return bytes(read_pages(self.descriptor, self.pages[name], size))

    def drop(self, name: str) -> None:
        if name in self:
            self._unshared.pop(name, None)
            self._release(self.pages.pop(name))

    def _release(self, pages: Sequence[int]) -> None:
        self._free += reversed(pages)
        if not self.pages and self.descriptor is not None:
            os.ftruncate(self.descriptor, 0)
            self._free.sort(reverse=True)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
