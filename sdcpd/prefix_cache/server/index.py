"""The index of saved KV, and the policy that moves blocks between the tiers."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from sdcpd.prefix_cache.blocks import Block, block_name, is_piece
from sdcpd.prefix_cache.memory_tier import MemoryTier
from sdcpd.prefix_cache.server.block_tree import BlockTree
from sdcpd.prefix_cache.server.disk_files import Entry, FileLost
from sdcpd.prefix_cache.server.disk_tier import DiskTier, DiskWork
from sdcpd.prefix_cache.server.eviction import EvictionQueue
from sdcpd.protocol.problems import Code, Problem

LEASE_S = 30.0
MAX_BLOCKS = 100_000
# Retention is in hours, so a block's time of use is written to disk no more often than this.
USE_RESOLUTION_S = 60

Tier = MemoryTier | DiskTier

log = logging.getLogger(__name__)


class PrefixIndex:
    """Decides which blocks of KV are kept, and in which tiers.

    A new block goes to shared memory at once, and to the disk as fast as that takes it, so that it
    outlives a crash. When cold it leaves shared memory, and later the disk; using it brings it
    back. These stay true:

    - Every block in the tree is in at least one tier, and neither tier is over its budget.
    - A block leaves the tree only with, or after, the blocks that follow it.
    - A leased block stays where it is, unless it is found to be damaged or the cache is cleared.

    A tier that fails costs one warning, and is tried again with the next block. Only the
    constructor waits for the disk: the owner performs the disk's work, and reads its files.
    `entry`, `stats` and searches of `tree` may be called from any thread, and one thread must call
    all the rest. Only this class may change `tree`.
    """

    def __init__(
        self,
        memory: MemoryTier,
        disk: DiskTier,
        retention_s: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.memory = memory
        self.disk = disk
        self._retention_s = retention_s
        self._clock = clock
        self.tree = BlockTree()
        self._queues: dict[Tier, EvictionQueue] = {memory: EvictionQueue(), disk: EvictionQueue()}
        self._leases: dict[tuple[str, str], float] = {}  # (block, holder) -> seconds left
        self._hits: Counter[str] = Counter()
        self._retired_scopes: set[str] = set()
        self._has_warned: set[str] = set()
        # Blocks in shared memory that wait for room in the disk's queue, the oldest first.
        self._unqueued: dict[str, None] = {}
        with self._tolerating("disk"):
            self._adopt(disk.open())

    @property
    def is_on(self) -> bool:
        return bool(self.memory.budget_bytes or self.disk.budget_bytes)

    def _adopt(self, stored: list[Entry]) -> None:
        """Takes in the blocks that the disk was found to hold."""
        self.disk.note_opened(stored)
        for entry in sorted(stored, key=lambda entry: entry.used_at):
            name = entry.block.name
            if name not in self.tree.entries:
                self.tree.add(name, entry)
            self._unqueued.pop(name, None)
            self._queues[self.disk].note_use(name)
        self.age(0)
        self._make_room(self.disk, 0, kept=self._leased())

    @contextlib.contextmanager
    def _tolerating(self, tier: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn_once(tier, error)

    def _warn_once(self, tier: str, error: OSError) -> None:
        if tier not in self._has_warned:
            log.warning("The KV cache's %s tier failed, which costs only time: %s", tier, error)
        self._has_warned.add(tier)

    def entry(self, name: str, role: str, scope: str) -> Entry:
        """Returns a block's entry, or raises NOT_FOUND, also for another role's or scope's."""
        entry = self.tree.entries.get(name)
        if entry is None or (entry.role, entry.scope) != (role, scope):
            raise Problem(Code.NOT_FOUND, "there is no such block")
        return entry

    def note_use(self, name: str) -> None:
        """Makes the chain that ends in the named block the last to be evicted or to expire."""
        now = int(self._clock())
        outdated = []
        for each in self.tree.lineage(name):
            for tier, queue in self._queues.items():
                if each in tier:
                    queue.note_use(each)
            entry = self.tree.entries[each]
            if abs(now - entry.used_at) > USE_RESOLUTION_S:
                entry.used_at = now
                outdated.append(entry)
        self.disk.note_use(outdated)

    def add(self, block: Block, data: bytes, root: str, role: str, scope: str) -> None:
        """Keeps a block whose parent is `root` or a saved block, or raises Problem."""
        if scope in self._retired_scopes:
            raise Problem(Code.UNUSABLE, "the cache was cleared after this session began")
        if block.parent != root:
            self.entry(block.parent, role, scope)
        name = block.name
        if name in self.tree.entries:
            return
        # A conversation's short last block gives way to the longer one of its next turn.
        if self.tree.has_children(block.parent) and not is_piece(block):
            for length in range(1, len(block.tokens)):
                self._discard_unless_leased(block_name(block.parent, block.tokens[:length]))
        # The parent's own ancestors are safe, because each of them has a child.
        kept = {block.parent, *self._leased()}
        while len(self.tree.entries) >= MAX_BLOCKS:
            if not (self._evict_one(self.disk, kept) or self._evict_one(self.memory, kept)):
                raise Problem(Code.STORAGE_FAILED, "the index has no room for the block")
        entry = Entry(block, role, scope, int(self._clock()))
        if self._make_room(self.memory, len(data), kept):
            self._write_to_memory(name, data)
        if self.disk.is_open and not self.disk.is_behind:
            self._write_to_disk(entry, data, kept)
        elif name in self.memory:
            self._unqueued[name] = None
        elif self.disk.is_behind:
            raise Problem(Code.RATE_LIMITED, "the disk has yet to take earlier blocks")
        if name not in self.memory and name not in self.disk:
            raise Problem(Code.STORAGE_FAILED, "no tier has room for the block")
        self.tree.add(name, entry)

    def _write_to_disk(self, entry: Entry, data: bytes, kept: Collection[str]) -> None:
        if self._make_room(self.disk, len(data), kept):
            name = entry.block.name
            self.disk.write(entry, data)
            self._queues[self.disk].note_use(name)
            self._queues[self.memory].unpark(name)  # Its copy there can go.

    def finish_disk_work(self, work: DiskWork) -> None:
        """Takes note of what the disk has done, and fills its queue again."""
        if name := self.disk.finish(work):
            self._drop_copy(self.disk, name)
        if work.error:
            self._warn_once("disk", work.error)
        elif work.opens:
            self._adopt(work.found)
        while self._unqueued and self.disk.is_open and not self.disk.is_behind:
            name = next(iter(self._unqueued))
            del self._unqueued[name]
            entry = self.tree.entries[name]
            data = self.memory.read(name, entry.block.size)
            self._write_to_disk(entry, data, {entry.block.parent, *self._leased()})

    def _write_to_memory(self, name: str, data: bytes) -> None:
        with self._tolerating("shared-memory"):
            self.memory.write(name, data)
            self._queues[self.memory].note_use(name)

    def _make_room(self, tier: Tier, size: int, kept: Collection[str]) -> bool:
        """Evicts blocks other than the `kept` ones, and returns whether `size` bytes now fit."""
        if size > tier.budget_bytes:
            return False
        while not tier.has_room(size):
            if not self._evict_one(tier, kept):
                return False
        return True

    def _evict_one(self, tier: Tier, kept: Collection[str]) -> bool:
        """Takes the coldest block that can go out of the tier. Returns False if none can."""
        queue = self._queues[tier]
        while name := next((each for each in queue if each not in kept), None):
            is_only_copy = not (name in self.memory and name in self.disk)
            # After a restart only the disk is left, so a chain must have no gap there either.
            leaves_gap = tier is self.disk and any(
                child in self.disk for child in self.tree.children(name)
            )
            if leaves_gap or (is_only_copy and self.tree.has_children(name)):
                queue.park(name)
                continue
            self._drop_copy(tier, name)
            return True
        return False

    def _drop_copy(self, tier: Tier, name: str) -> None:
        """Takes a block out of one tier, and out of the tree if the other lacks it."""
        if name in self.memory and name in self.disk:
            self._drop(tier, name)
        else:
            self.discard(name)

    def _drop(self, tier: Tier, name: str) -> None:
        tier.drop(name)
        if tier is self.memory:
            self._unqueued.pop(name, None)
        self._queues[tier].remove(name)
        self._queues[tier].unpark(self.tree.entries[name].block.parent)

    def _leased(self) -> set[str]:
        return {name for name, _ in self._leases}

    def lease(self, entry: Entry, holder: str) -> bool:
        """Leases a block. Returns whether it is to be read and given to `promote`."""
        name = entry.block.name
        self._leases[name, holder] = LEASE_S
        self._hits["memory" if name in self.memory else "disk"] += 1
        return name not in self.memory and self._demote_for(entry.block.size)

    def promote(self, entry: Entry, data: bytes) -> None:
        """Puts a block that was read from the disk in shared memory, if it is still wanted."""
        name = entry.block.name
        if self._has(entry) and name not in self.memory and self._demote_for(len(data)):
            self._write_to_memory(name, data)

    def _has(self, entry: Entry) -> bool:
        # A block that was discarded and saved again has a new entry, and may have other bytes.
        return self.tree.entries.get(entry.block.name) is entry

    def _demote_for(self, size: int) -> bool:
        """Makes room in shared memory without losing a block, which a reader may want next."""
        if size > self.memory.budget_bytes:
            return False
        leased = self._leased()
        while not self.memory.has_room(size):
            spare = (n for n in self._queues[self.memory] if n in self.disk and n not in leased)
            if (name := next(spare, None)) is None:
                return False
            self._drop(self.memory, name)
        return True

    def end_lease(self, name: str, holder: str) -> None:
        self._leases.pop((name, holder), None)

    def read_without_disk(self, entry: Entry) -> bytes | None:
        """Returns a block's bytes, or None if only its file has them."""
        name = entry.block.name
        if name in self.memory:
            return self.memory.read(name, entry.block.size)
        return self.disk.read_queued(name)

    def note_unreadable(self, entry: Entry, error: OSError) -> None:
        """Forgets a block whose file is gone. After any other error it is tried again."""
        if self._has(entry):
            self._warn_once("disk", error)
            if isinstance(error, FileLost) and entry.block.name in self.disk:
                self._drop_copy(self.disk, entry.block.name)

    def discard(self, name: str) -> None:
        """Deletes a block and all that follow it from both tiers, even if some are leased."""
        for each in reversed(self.tree.subtree(name)):
            for tier in self._queues:
                self._drop(tier, each)
            self.tree.remove(each)

    def _discard_unless_leased(self, name: str) -> None:
        if name in self.tree.entries and self._leased().isdisjoint(self.tree.subtree(name)):
            self.discard(name)

    def age(self, seconds: float) -> None:
        """Counts `seconds` off each lease, and deletes the blocks whose retention has ended."""
        self._leases = {key: left - seconds for key, left in self._leases.items() if left > seconds}
        now = self._clock()
        expired = [
            name
            for name, entry in self.tree.entries.items()
            if abs(now - entry.used_at) > self._retention_s
        ]
        for name in expired:
            self._discard_unless_leased(name)
        self.disk.retry()

    def clear(self, retired_scopes: Collection[str] = ()) -> None:
        """Forgets every block, after which the owner must wipe the disk's files.

        Workers may still offer KV of the retired scopes; it is refused.
        """
        self._retired_scopes |= set(retired_scopes)
        for name in list(self.tree.entries):
            self.discard(name)
        self.disk.forget_deletions()

    def stats(self) -> dict[str, dict[str, int]]:
        return {
            "memory": {
                "bytes": self.memory.used_bytes,
                "budget_bytes": self.memory.budget_bytes,
                "blocks": len(self.memory),
                "hits": self._hits["memory"],
                "leases": len(self._leases),
            },
            "disk": {
                "bytes": self.disk.written_bytes,
                "budget_bytes": self.disk.budget_bytes,
                "blocks": self.disk.num_written,
                "hits": self._hits["disk"],
            },
        }

    def close(self) -> None:
        self.memory.close()
        self.disk.files.close()
