"""What the KvPool keeps about each of a model's sequences, and about each session."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sdcpd.engine.kv.images import SessionImages
from sdcpd.engine.kv.shared_prefixes import Spans


class SavedBlock(NamedTuple):
    """A part of a slot's KV that the prefix cache holds under this name."""

    name: str
    # The position up to which it holds the slot's tokens.
    end: int


@dataclass(eq=False)
class Slot:
    """One of the model's sequences. Anyone may read it, but only the pool changes it."""

    index: int
    # Exactly the tokens whose KV the sequence holds.
    tokens: list[int] = field(default_factory=list)
    scope: bytes | None = None
    # None while the slot is idle.
    owner: "Claim | None" = None
    # Orders the idle slots, so that the least recently used is overwritten first.
    idle_since: int = 0
    # The part of its start that other slots may hold too.
    shared: Spans = ()
    # Its first blocks, as far as the prefix cache is known to hold them.
    saved: list[SavedBlock] = field(default_factory=list)
    saved_checkpoints: set[int] = field(default_factory=set)
    # The prefix cache may have dropped some of those while the slot lay idle.
    needs_cache_search: bool = True
    is_unsaveable: bool = False

    @property
    def num_saved(self) -> int:
        return self.saved[-1].end if self.saved else 0


@dataclass(eq=False)
class Claim:
    """A session's share of the pool. Anyone may read it, but only the pool changes it."""

    # KV is reused only within a scope. None uses nobody's KV, and lets nobody use its own.
    scope: bytes | None
    # The order of arrival. When room is short the earlier claim wins, so that one can finish.
    rank: int
    images: SessionImages | None = None
    slot: Slot | None = None
    # The tokens that the slot has room set aside for. They may not all be computed yet.
    reserved_tokens: list[int] = field(default_factory=list)
    # Their number. The list itself may be `text`, which changes before it is placed again.
    num_reserved: int = 0
    # The list that `restate` gave last. Its first `num_settled` tokens will never change, and the
    # slot is known to differ from it in none of its first `num_agreed`.
    text: list[int] = field(default_factory=list)
    num_settled: int = 0
    num_agreed: int = 0
    # The tokens that went through the model for this claim, and did not come from a cache.
    num_computed: int = 0
    # The positions at which a model with checkpoints should keep one for later claims.
    wanted_checkpoints: set[int] = field(default_factory=set)
    is_closed: bool = False
