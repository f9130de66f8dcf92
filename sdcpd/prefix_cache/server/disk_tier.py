"""Which blocks the disk holds, and the changes that it has yet to make."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sdcpd.prefix_cache.server.disk_files import DiskFiles, Entry, NotOurs

# No further block is queued once this much waits for the disk.
MAX_QUEUED_BYTES = 32 << 20


@dataclass(eq=False)
class QueuedBlock:
    entry: Entry
    data: bytes


@dataclass
class DiskWork:
    """One turn of the thread that writes to the disk. `DiskTier.perform` fills in the outcome."""

    opens: bool
    deleted: set[str]
    updated: list[Entry]
    written: QueuedBlock | None
    # What an opening found.
    found: list[Entry] = field(default_factory=list)
    error: OSError | None = None


class DiskTier:
    """Keeps account of the blocks on the disk, within a budget, and queues every change to them.

    A block counts as held from the moment at which it is queued, and is read from the queue until
    it has been written. The queue has at most one change for each block, so it stays bounded
    however long the disk stalls. It evicts nothing by itself: the caller makes room first.

    Only `open`, `perform` and the methods of `files` wait for the disk. One thread must call all
    the others.
    """

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.files = DiskFiles(folder)
        # Until it is, the folder may hold anything, and so nothing is written to it.
        self.is_open = False
        self._sizes: dict[str, int] = {}
        self._held_bytes = 0
        self._is_opening_due = False
        self._to_delete: set[str] = set()
        # Those whose deletion has failed, and waits for `retry`.
        self._undeleted: set[str] = set()
        self._to_update: dict[str, Entry] = {}
        self._to_write: dict[str, QueuedBlock] = {}
        self._queued_bytes = 0
        self._being_written: QueuedBlock | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    @property
    def num_written(self) -> int:
        return len(self._sizes) - len(self._to_write)

    @property
    def written_bytes(self) -> int:
        return self._held_bytes - self._queued_bytes

    @property
    def is_behind(self) -> bool:
        """Whether the queue is full."""
        return self._queued_bytes >= MAX_QUEUED_BYTES

    def open(self) -> list[Entry]:
        """Returns what an earlier run left, for `note_opened`. Raises OSError."""
        if not self.budget_bytes:
            with contextlib.suppress(NotOurs):
                self.files.wipe()
            return []
        return self.files.open()

    def note_opened(self, entries: list[Entry]) -> None:
        self.is_open = True
        self._sizes = {entry.block.name: entry.block.size for entry in entries}
        self._held_bytes = sum(self._sizes.values())

    def retry(self) -> None:
        """Queues again the opening or the deletions that have failed."""
        self._is_opening_due = not self.is_open
        self._to_delete |= self._undeleted - self._sizes.keys()
        self._undeleted = set()

    def has_room(self, size: int) -> bool:
        return self._held_bytes + size <= self.budget_bytes

    def write(self, entry: Entry, data: bytes) -> None:
        name = entry.block.name
        self._to_write[name] = QueuedBlock(entry, data)
        self._queued_bytes += len(data)
        self._sizes[name] = len(data)
        self._held_bytes += len(data)

    def note_use(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if (name := entry.block.name) in self and name not in self._to_write:
                self._to_update[name] = entry

    def read_queued(self, name: str) -> bytes | None:
        queued = self._to_write.get(name)
        return queued.data if queued else None

    def drop(self, name: str) -> None:
        if name not in self:
            return
        self._held_bytes -= self._sizes.pop(name)
        self._to_update.pop(name, None)
        queued = self._unqueue(name)
        if queued is None or queued is self._being_written:
            self._to_delete.add(name)

    def _unqueue(self, name: str) -> QueuedBlock | None:
        queued = self._to_write.pop(name, None)
        if queued:
            self._queued_bytes -= len(queued.data)
        return queued

    def forget_deletions(self) -> None:
        """Empties the queue of a tier whose blocks have all been dropped, and that is wiped."""
        self._to_delete = set()
        self._undeleted = set()

    def take_work(self) -> DiskWork | None:
        """Returns the next turn's work, if any. `finish` must follow before this is asked again."""
        self._being_written = next(iter(self._to_write.values()), None)
        if not (self._is_opening_due or self._to_delete or self._to_update or self._being_written):
            return None
        updated = list(self._to_update.values())
        work = DiskWork(self._is_opening_due, self._to_delete, updated, self._being_written)
        self._is_opening_due = False
        self._to_delete = set()
        self._to_update = {}
        return work

    def perform(self, work: DiskWork) -> None:
        try:
            if work.opens:
                work.found = self.open()
            # Deleting comes first, so that the files never exceed the budget.
            self.files.delete(work.deleted)
            self.files.update(work.updated)
            if work.written:
                self.files.write(work.written.entry, work.written.data)
        except OSError as error:
            work.error = error

    def finish(self, work: DiskWork) -> str | None:
        """Takes note of the outcome. Returns the name of a held block that was not written."""
        self._being_written = None
        if work.error:
            self._undeleted |= work.deleted
        if work.written is None:
            return None
        name = work.written.entry.block.name
        if self._to_write.get(name) is not work.written:  # It was dropped meanwhile.
            return None
        if work.error:
            return name
        self._unqueue(name)
        return None
