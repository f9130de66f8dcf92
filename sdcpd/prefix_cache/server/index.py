"""The index of saved KV, and the policy that moves blocks between the tiers."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from sdcpd.prefix_cache.blocks import Block, block_name, is_piece
from sdcpd.prefix_cache.memory_tier import MemoryTier
from sdcpd.prefix_cache.server.block_tree import BlockTree
from sdcpd.prefix_cache.server.disk_tier import DiskTier, Entry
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

    A new block is written to both tiers, so that it outlives a crash. When cold it leaves shared
    memory, and later the disk; using it brings it back. These stay true:

    - Every block in the tree is in at least one tier, and neither tier is over its budget.
    - A block leaves the tree only with, or after, the blocks that follow it.
    - A leased block stays where it is, unless it is found to be damaged or the cache is cleared.

    A tier that fails costs one warning, and is tried again with the next block. `entry`,
    `stats` and searches of `tree` use no file and may be called from any thread. The others may
    wait for the disk, and one thread must call them all. Only this class may change `tree`.
    """

    def __init__(
        self,
        memory: MemoryTier,
        disk: DiskTier,
        retention_s: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.memory = memory
        self._disk = disk
        self._retention_s = retention_s
        self._clock = clock
        self.tree = BlockTree()
        self._queues: dict[Tier, EvictionQueue] = {memory: EvictionQueue(), disk: EvictionQueue()}
        self._leases: dict[tuple[str, str], float] = {}  # (block, holder) -> seconds left
        self._hits: Counter[str] = Counter()
        self._retired_scopes: set[str] = set()
        self._has_warned: set[str] = set()
        self._load()

    @property
    def is_on(self) -> bool:
        return bool(self.memory.budget_bytes or self._disk.budget_bytes)

    def _load(self) -> None:
        stored: list[Entry] = []
        with self._tolerating("disk"):
            stored = self._disk.open()
        for entry in sorted(stored, key=lambda entry: entry.used_at):
            name = entry.block.name
            self.tree.add(name, entry)
            self._queues[self._disk].note_use(name)
        self.age(0)
        self._make_room(self._disk, 0, kept=())

    @contextlib.contextmanager
    def _tolerating(self, tier: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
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
        with self._tolerating("disk"):
            self._disk.note_use(outdated)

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
            if not (self._evict_one(self._disk, kept) or self._evict_one(self.memory, kept)):
                raise Problem(Code.STORAGE_FAILED, "the index has no room for the block")
        entry = Entry(block, role, scope, int(self._clock()))
        if self._make_room(self._disk, len(data), kept):
            with self._tolerating("disk"):
                self._disk.write(entry, data)
                self._queues[self._disk].note_use(name)
        if self._make_room(self.memory, len(data), kept):
            self._write_to_memory(name, data)
        if name not in self.memory and name not in self._disk:
            raise Problem(Code.STORAGE_FAILED, "no tier has room for the block")
        self.tree.add(name, entry)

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
            is_only_copy = not (name in self.memory and name in self._disk)
            # After a restart only the disk is left, so a chain must have no gap there either.
            leaves_gap = tier is self._disk and any(
                child in self._disk for child in self.tree.children(name)
            )
            if leaves_gap or (is_only_copy and self.tree.has_children(name)):
                queue.park(name)
                continue
            if is_only_copy:
                self.discard(name)
            else:
                self._drop(tier, name)
            return True
        return False

    def _drop(self, tier: Tier, name: str) -> None:
        with self._tolerating("disk"):
            tier.drop(name)
        self._queues[tier].remove(name)
        self._queues[tier].unpark(self.tree.entries[name].block.parent)

    def _leased(self) -> set[str]:
        return {name for name, _ in self._leases}

    def lease(self, entry: Entry, holder: str) -> tuple[int, ...] | None:
        """Leases a block, and returns its pages, or None if it cannot enter shared memory."""
        name = entry.block.name
        self._leases[name, holder] = LEASE_S
        self._hits["memory" if name in self.memory else "disk"] += 1
        if name not in self.memory and self._demote_for(entry.block.size):
            self._write_to_memory(name, self.read(entry))
        return self.memory.pages.get(name)

    def _demote_for(self, size: int) -> bool:
        """Makes room in shared memory without losing a block, which a reader may want next."""
        if size > self.memory.budget_bytes:
            return False
        leased = self._leased()
        while not self.memory.has_room(size):
            spare = (n for n in self._queues[self.memory] if n in self._disk and n not in leased)
            if (name := next(spare, None)) is None:
                return False
            self._drop(self.memory, name)
        return True

    def end_lease(self, name: str, holder: str) -> None:
        self._leases.pop((name, holder), None)

    def read(self, entry: Entry) -> bytes:
        name = entry.block.name
        if name in self.memory:
            return bytes(self.memory.read(name, entry.block.size))
        with self._tolerating("disk"):
            return self._disk.read(name)
        self.discard(name)
        raise Problem(Code.NOT_FOUND, "the block cannot be read")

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

    def clear(self, retired_scopes: Collection[str] = ()) -> None:
        """Deletes every block. Workers may still offer KV of the retired scopes; it is refused."""
        self._retired_scopes |= set(retired_scopes)
        self._disk.wipe()
        for name in list(self.tree.entries):
            self.discard(name)

    def stats(self) -> dict[str, dict[str, int]]:
        tiers: dict[str, Tier] = {"memory": self.memory, "disk": self._disk}
        described = {
            name: {
                "bytes": tier.used_bytes,
                "budget_bytes": tier.budget_bytes,
                "blocks": len(tier),
                "hits": self._hits[name],
            }
            for name, tier in tiers.items()
        }
        described["memory"]["leases"] = len(self._leases)
        return described

    def close(self) -> None:
        self.memory.close()
        self._disk.close()
