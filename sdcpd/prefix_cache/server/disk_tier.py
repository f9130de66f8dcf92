"""Saved KV on disk: an LMDB index, and a file for each block so that deleting one frees its space.

Format 1, under the cache folder:
  format   the text "1"
  index/   LMDB: block name -> the CBOR of an Entry
  blocks/  a file for each block, named as in the index

A block's file is written before its index entry. Nothing is flushed, because all of it can be
computed again: after a loss of power, a torn block fails its checksum and is a miss, and a damaged
index is started afresh.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import lmdb
from msgspec import Struct

from sdcpd.lmdb_damage import find_damage
from sdcpd.prefix_cache.blocks import Block
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Problem

FORMAT = b"1"
INDEX_BYTES = 1 << 30
# Left free for the commit log, and for everything else on the disk.
RESERVED_BYTES = 1 << 30

log = logging.getLogger(__name__)


class Entry(Struct):
    """A block as the index lists it, with who may read it and when it was last used."""

    block: Block
    role: str
    scope: str
    used_at: int  # Unix time


class DiskTier:
    """Holds blocks' bytes in files within a budget, and lists them for the next start.

    It evicts nothing by itself: the caller makes room before it writes. Any method may raise
    OSError, and the caller then goes on without the disk.
    """

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self._folder = folder
        self._blocks = folder / "blocks"
        self._sizes: dict[str, int] = {}
        self._index: lmdb.Environment | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def open(self) -> list[Entry]:
        """Opens the tier, and returns what an earlier run left, less what is torn or damaged."""
        self._check_format()
        if not self.budget_bytes:
            shutil.rmtree(self._folder, ignore_errors=True)
            return []
        try:
            entries = self._read_index()
        except OSError as error:
            self.wipe()
            entries = self._read_index()
            log.warning("The index of saved KV was damaged (%s). The cache starts empty.", error)
        file_sizes = {path.name: path.stat().st_size for path in self._blocks.iterdir()}
        self._sizes = {
            name: entry.block.size
            for name, entry in entries.items()
            if file_sizes.get(name) == entry.block.size
        }
        self.used_bytes = sum(self._sizes.values())
        if num_torn := len(entries) - len(self._sizes):
            log.warning("%d blocks of saved KV were damaged, and will be computed again.", num_torn)
        for name in (file_sizes.keys() | entries.keys()) - self._sizes.keys():
            self._delete(name)
        return [entries[name] for name in self._sizes]

    def _check_format(self) -> None:
        marker = self._folder / "format"
        found = marker.read_bytes().strip() if marker.exists() else b""
        if found == FORMAT:
            return
        if found.isdigit():
            self.budget_bytes = 0  # From here on, nothing in the folder is touched.
            raise OSError(
                f"{self._folder} has format {found[:9].decode()}, from a newer sdcpd. "
                "Upgrade, or delete that folder."
            )
        if {path.name for path in self._folder.glob("*")} - {"format", "index", "blocks"}:
            self.budget_bytes = 0
            raise OSError(f"{self._folder} has files that are not ours. Move them away.")
        if marker.exists():
            log.warning("%s was damaged, and is written again.", marker)

    def _read_index(self) -> dict[str, Entry]:
        entries = {}
        with self._transaction() as transaction:
            for key, value in transaction.cursor():
                try:
                    entry = codec.decode(bytes(value), Entry)
                except Problem as problem:
                    raise OSError(f"an entry cannot be read: {problem}") from None
                name = entry.block.name
                if name.encode() != key:
                    raise OSError("an entry does not match its name")
                entries[name] = entry
        return entries

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[lmdb.Transaction]:
        try:
            if self._index is None or not self._blocks.exists():  # Somebody may delete the folder.
                self.close()
                self._index = self._open_index()
            with self._index.begin(write=True) as transaction:
                yield transaction
        except lmdb.Error as error:
            raise OSError(str(error)) from None

    def _open_index(self) -> lmdb.Environment:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._folder / "format").write_bytes(FORMAT)
        self._blocks.mkdir(mode=0o700, exist_ok=True)
        folder = self._folder / "index"
        if damage := find_damage(folder):
            raise OSError(damage)
        return lmdb.open(str(folder), map_size=INDEX_BYTES, sync=False, mode=0o700, lib_version=0)

    def has_room(self, size: int) -> bool:
        return self.used_bytes + size <= self.budget_bytes

    def write(self, entry: Entry, data: bytes | bytearray) -> None:
        name = entry.block.name
        try:
            with self._transaction() as transaction:
                if shutil.disk_usage(self._folder).free < RESERVED_BYTES + len(data):
                    raise OSError(f"the disk of {self._folder} has less than 1 GiB free")
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
                with open(os.open(self._blocks / name, flags, 0o600), "wb") as file:
                    file.write(data)
                transaction.put(name.encode(), codec.encode(entry))
        except OSError:
            (self._blocks / name).unlink(missing_ok=True)
            raise
        self._sizes[name] = len(data)
        self.used_bytes += len(data)

    def note_use(self, entries: Iterable[Entry]) -> None:
        if held := [entry for entry in entries if entry.block.name in self]:
            with self._transaction() as transaction:
                for entry in held:
                    transaction.put(entry.block.name.encode(), codec.encode(entry))

    def read(self, name: str) -> bytes:
        with (self._blocks / name).open("rb") as file:
            return file.read(self._sizes[name])

    def drop(self, name: str) -> None:
        if name in self:
            self.used_bytes -= self._sizes.pop(name)
            self._delete(name)

    def _delete(self, name: str) -> None:
        (self._blocks / name).unlink(missing_ok=True)
        with self._transaction() as transaction:
            transaction.delete(name.encode())

    def wipe(self) -> None:
        """Deletes the whole folder, because the index's free pages may still hold old tokens."""
        if self.budget_bytes:
            self.close()
            self._sizes = {}
            self.used_bytes = 0
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None
