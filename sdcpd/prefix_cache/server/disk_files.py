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
from collections.abc import Collection, Iterator
from pathlib import Path

import lmdb
from msgspec import Struct

from sdcpd.lmdb_damage import DAMAGE_ERRORS, find_damage, map_size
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


class NotOurs(OSError):
    """The folder is a newer sdcpd's or another program's, so nothing in it is touched."""


class FileLost(OSError):
    """A block's file is missing or cut short, so reading it again is of no use."""


class _Damaged(OSError):
    """The index's bytes are not ones that sdcpd wrote."""


class DiskFiles:
    """Reads and writes the cache folder. Any method may wait for the disk, and raise OSError.

    They must be called one at a time, but `read` may run beside any other.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blocks = folder / "blocks"
        self._index: lmdb.Environment | None = None

    def open(self) -> list[Entry]:
        """Returns what an earlier run left, less what is torn or damaged."""
        self._check_format()
        try:
            entries = self._read_index()
        except _Damaged as damage:
            self.wipe()
            entries = self._read_index()
            log.warning("The index of saved KV was damaged (%s). The cache starts empty.", damage)
        sizes = {path.name: path.stat().st_size for path in self._blocks.iterdir()}
        whole = {name for name, entry in entries.items() if sizes.get(name) == entry.block.size}
        if num_torn := len(entries) - len(whole):
            log.warning("%d blocks of saved KV were damaged, and will be computed again.", num_torn)
        self.delete((sizes.keys() | entries.keys()) - whole)
        return [entry for name, entry in entries.items() if name in whole]

    def _check_format(self) -> None:
        marker = self._folder / "format"
        found = marker.read_bytes().strip() if marker.exists() else b""
        if found == FORMAT:
            return
        if found.isdigit():
            raise NotOurs(
                f"{self._folder} has format {found[:9].decode()}, from a newer sdcpd. "
                "Upgrade, or delete that folder."
            )
        if {path.name for path in self._folder.glob("*")} - {"format", "index", "blocks"}:
            raise NotOurs(f"{self._folder} has files that are not ours. Move them away.")
        if marker.exists():
            log.warning("%s was damaged, and is written again.", marker)
            marker.write_bytes(FORMAT)

    def _read_index(self) -> dict[str, Entry]:
        entries = {}
        with self._transaction() as transaction:
            for key, value in transaction.cursor():
                try:
                    entry = codec.decode(bytes(value), Entry)
                except Problem as problem:
                    raise _Damaged(f"an entry cannot be read: {problem}") from None
                name = entry.block.name
                if name.encode() != key:
                    raise _Damaged("an entry does not match its name")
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
        except DAMAGE_ERRORS as error:
            raise _Damaged(str(error)) from None
        except lmdb.Error as error:
            raise OSError(str(error)) from None

    def _open_index(self) -> lmdb.Environment:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._folder / "format").write_bytes(FORMAT)
        self._blocks.mkdir(mode=0o700, exist_ok=True)
        folder = self._folder / "index"
        if damage := find_damage(folder):
            raise _Damaged(damage)
        size = map_size(folder, INDEX_BYTES)
        return lmdb.open(str(folder), map_size=size, sync=False, mode=0o700, lib_version=0)

    def write(self, entry: Entry, data: bytes) -> None:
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

    def update(self, entries: Collection[Entry]) -> None:
        if entries:
            with self._transaction() as transaction:
                for entry in entries:
                    transaction.put(entry.block.name.encode(), codec.encode(entry))

    def read(self, block: Block) -> bytes:
        path = self._blocks / block.name
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if len(data := file.read(block.size)) == block.size:
                return data
        raise FileLost(f"{path} is missing or cut short")

    def delete(self, names: Collection[str]) -> None:
        if names:
            for name in names:
                (self._blocks / name).unlink(missing_ok=True)
            with self._transaction() as transaction:
                for name in names:
                    transaction.delete(name.encode())

    def wipe(self) -> None:
        """Deletes every file, because the index's free pages may still hold old tokens."""
        self.close()
        self._check_format()
        for folder in (self._folder / "index", self._blocks):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
        # Beside a stray file, only the marker shows that the folder is ours.
        if [path.name for path in self._folder.glob("*")] == ["format"]:
            (self._folder / "format").unlink()
        with contextlib.suppress(OSError):  # It may be a link to another disk, or a mount point.
            self._folder.rmdir()

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None
