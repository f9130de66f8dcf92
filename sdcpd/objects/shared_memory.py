"""Objects that are handed over through shared memory: draft rows, and KV on its way to the store.

Each worker writes to an arena of its own. An arena is a file without a name, passed to workers as a
descriptor, so nothing is left behind however the daemon ends. An object's name ends in its arena
and offset, which lets a reader find it without asking anyone.
"""

import mmap
import os
import re
import struct
import tempfile
import zlib
from collections.abc import Sequence
from hashlib import sha256

from sdcpd.protocol.references import Reference

ARENA_BYTES = 32 << 20
_HEADER = struct.Struct("<16sII")  # digest of the key, length, CRC-32
_PLACE = re.compile(r".*\.shm(\d{1,3})-(\d{1,10})")


def create_arena() -> int:
    return create_nameless_file("rows", ARENA_BYTES)


def has_files_in_memory() -> bool:
    """Returns whether a nameless file stays in memory. If not, the system may write it to disk."""
    return hasattr(os, "memfd_create")


def create_nameless_file(purpose: str, num_bytes: int) -> int:
    """Creates a file that has no name, in memory where the system allows. Returns its descriptor.

    Its first `num_bytes` are reserved now, since running out under a mapping would be a bus error.
    Writing past them makes it grow.
    """
    with (
        open(os.memfd_create(f"sdcpd-{purpose}"), "r+b")
        if has_files_in_memory()
        else tempfile.TemporaryFile()
    ) as file:
        file.write(bytes(num_bytes))
        file.flush()
        return os.dup(file.fileno())


def _stamp(reference: Reference) -> bytes:
    return sha256(reference.key.encode()).digest()[:16]


class SharedMemory:
    """A process's view of the arenas. It writes only to arena number `own`."""

    def __init__(self, descriptors: Sequence[int] = (), own: int | None = None) -> None:
        self._own = own
        self._arenas = [
            mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if i == own else mmap.ACCESS_READ)
            for i, descriptor in enumerate(descriptors)
        ]
        self._leased: dict[Reference, tuple[int, int]] = {}

    def close(self) -> None:
        """Unmaps the arenas. Each keeps all of its memory for as long as any process maps it."""
        while self._arenas:
            self._arenas.pop().close()

    def put(self, stem: Reference, data: bytes) -> Reference | None:
        """Holds `data` until `end_lease`. Returns its full name, or None if there is no room."""
        if self._own is None:
            return None
        arena = self._arenas[self._own]
        size = _HEADER.size + len(data)
        offset = 0
        for start, end in sorted(self._leased.values()):
            if offset + size <= start:
                break
            offset = end
        if offset + size > len(arena):
            return None
        reference = Reference(stem.scope, f"{stem.name}.shm{self._own}-{offset}")
        _HEADER.pack_into(arena, offset, _stamp(reference), len(data), zlib.crc32(data))
        arena[offset + _HEADER.size : offset + size] = data
        self._leased[reference] = (offset, offset + size)
        return reference

    def end_lease(self, reference: Reference) -> bool:
        """Frees the object's room for reuse. Returns whether the object was ours."""
        return self._leased.pop(reference, None) is not None

    def get(self, reference: Reference) -> bytes | None:
        """Returns a checked copy of the object, which its writer cannot change, or else None."""
        place = _PLACE.fullmatch(reference.name)
        if place is None or int(place[1]) >= len(self._arenas):
            return None
        arena, start = self._arenas[int(place[1])], int(place[2]) + _HEADER.size
        if start > len(arena):
            return None
        stamp, length, checksum = _HEADER.unpack_from(arena, start - _HEADER.size)
        if stamp != _stamp(reference):
            return None
        data = arena[start : start + length]
        return data if zlib.crc32(data) == checksum else None
