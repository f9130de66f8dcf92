"""Shares a model's KV memory among sessions.

The memory is `capacity` positions, divided among a fixed number of slots. A slot is one of the
model's sequences. A session has a claim on the pool, and the claim is given a slot when it first
needs one.

Callers always state the whole token list that they want. What a slot holds beyond the matching
prefix is dropped, so rejected draft tokens need no separate rollback that could be forgotten. When
a session ends its slot keeps the KV until the room is needed, which spares the next turn of a chat
its prefill. That is the first tier of the prefix cache.

A session's rounds state their lists through `restate`, so that the work of a round does not grow
with the context: the pool then knows which start it need neither copy nor compare.
"""

import asyncio
import itertools
from collections.abc import Sequence

from sdcpd.engine.image_blocks import without_first_part
from sdcpd.engine.kv.images import SessionImages
from sdcpd.engine.kv.planner import KvPlanner
from sdcpd.engine.kv.shared_prefixes import clipped, lending
from sdcpd.engine.kv.slots import Claim, SavedBlock, Slot
from sdcpd.engine.model import Model
from sdcpd.engine.rollback.checkpoints import parting_points, points_after_images
from sdcpd.errors import InvariantBroken
from sdcpd.token_lists import common_length

__all__ = ["Claim", "KvPool", "Slot"]

# Whoever saves KV is woken when a slot passes a multiple of this, and not after every pass.
SAVING_STEP_TOKENS = 16


class KvPool(KvPlanner):
    """The one owner of a model's KV memory.

    It keeps two things true: each slot's `tokens` are what the model holds in that sequence, and
    what is reserved and what lies idle together fit in the model's capacity. A prefix that several
    slots share is counted once.

    The model runs its passes on another thread. Whoever runs a pass, or calls one of the methods
    under "Changes", must hold `lock`.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.lock = asyncio.Lock()
        # Set when there may be more KV to save, or more time in which to save it.
        self.changed = asyncio.Event()
        self.num_claims = 0
        # Claims that found some of their tokens in memory when they were placed.
        self.num_hits = 0
        self._counter = itertools.count(1)
        # At least this many positions are neither reserved nor idle. None if that is not known.
        self._num_free: int | None = None

    def open_claim(self, scope: bytes | None, images: SessionImages | None = None) -> Claim:
        """Returns a claim that ranks after all earlier ones. It has no slot until it is placed."""
        self.num_claims += 1
        return Claim(scope, next(self._counter), images)

    def close_claim(self, claim: Claim) -> None:
        """Leaves the claim's KV in an idle slot. It is safe to repeat, and safe during a pass."""
        if not claim.is_closed:
            claim.is_closed = True
            self.num_claims -= 1
            self._vacate(claim)
            self.changed.set()

    def _vacate(self, claim: Claim) -> None:
        if slot := claim.slot:
            slot.owner = None
            slot.idle_since = next(self._counter)
            claim.slot = None
            claim.reserved_tokens = []
            claim.num_reserved = claim.num_agreed = 0

    def restate(self, claim: Claim, settled: Sequence[int], draft: Sequence[int]) -> list[int]:
        """Returns `settled` and then `draft`, in a list that is good until the next call.

        From one call to the next, `settled` may only grow.
        """
        if len(settled) < claim.num_settled:
            raise InvariantBroken("a claim's settled tokens were taken back")
        claim.text[claim.num_settled :] = [*settled[claim.num_settled :], *draft]
        claim.num_agreed = min(claim.num_agreed, claim.num_settled)
        claim.num_settled = len(settled)
        return claim.text

    def unsettle(self, claim: Claim) -> None:
        """Lets the next `restate` give another text. The claim keeps the KV of a common start."""
        claim.num_settled = claim.num_agreed = 0

    def backlog(self, claim: Claim, settled: Sequence[int], draft: Sequence[int] = ()) -> int:
        """Returns how many of the tokens that `restate` gives are still to be computed."""
        tokens = self.restate(claim, settled, draft)
        return len(tokens) - self.usable_length(claim, tokens)

    # Changes. All of these need `lock`.

    def place(self, claim: Claim, tokens: list[int], max_reused: int) -> Slot | None:
        """Gives the claim a slot that holds a prefix of `tokens` and has room for all of them.

        It carries out `plan`, and returns None if the claim has to wait or is closed.
        """
        if self._grow_in_place(claim, tokens, max_reused):
            return claim.slot
        if self._checkpointed and claim.slot is None:
            self._want_checkpoints(claim, tokens, max_reused, self._checkpointed.end_of_turn)
        placement = self.plan(claim, tokens, max_reused)
        if placement is None or claim.is_closed:
            return None
        for loser in placement.preempted:
            self._vacate(loser)
        slot = placement.slot
        if slot is placement.source:
            self.truncate(slot, placement.num_reused)
        else:
            self.truncate(slot, 0)
            if placement.num_reused:
                self._borrow(placement.source, slot, placement.num_reused)
        for idle, length in placement.evicted.items():
            self.truncate(idle, length)
        if claim.slot is None:
            self._occupy(slot, claim)
        _reserve(claim, tokens)
        # The model may have given less of the prefix, and then the plan counted on sharing in vain.
        if len(slot.tokens) >= placement.num_reused:
            self._num_free = placement.num_free
        else:
            self._num_free = None
            if not self.place(claim, tokens, max_reused):
                self._vacate(claim)
        return claim.slot

    def _want_checkpoints(
        self, claim: Claim, tokens: list[int], limit: int, end_of_turn: frozenset[int]
    ) -> None:
        """Asks for checkpoints where the text's messages end, and where it leaves other texts.

        More texts may leave at the same place, so a claim that has yet to get there is asked too.
        """
        claim.wanted_checkpoints = parting_points(tokens, end_of_turn)
        if claim.images:
            claim.wanted_checkpoints |= points_after_images(claim.images.spans)
        forks = {
            slot: min(limit, common_length(_text_of(slot), tokens))
            for slot in self.slots
            if slot.scope == claim.scope
        }
        for slot, fork in forks.items():
            if slot.owner and len(slot.tokens) < fork:
                slot.owner.wanted_checkpoints.add(fork)
        claim.wanted_checkpoints.add(max(forks.values(), default=0))

    def _grow_in_place(self, claim: Claim, tokens: list[int], max_reused: int) -> bool:
        """Spares most rounds a plan: those that change only their own end, and fit in free room."""
        if claim.slot is None:
            return False
        self.truncate(claim.slot, self._usable_in(claim.slot, claim, tokens, max_reused))
        growth = len(tokens) - claim.num_reserved
        if self._num_free is None or growth > self._num_free:
            return False
        self._num_free -= growth
        _reserve(claim, tokens)
        return True

    def _borrow(self, source: Slot, empty: Slot, length: int) -> None:
        length = self._model.share_prefix(source.index, empty.index, length)
        source.shared = lending(source.shared, length)
        empty.shared = clipped(source.shared, length)
        empty.tokens = source.tokens[:length]

    def _occupy(self, slot: Slot, claim: Claim) -> None:
        claim.slot = slot
        slot.owner = claim
        slot.scope = claim.scope
        slot.needs_cache_search = True
        slot.saved_checkpoints = set()
        slot.is_unsaveable = False
        if slot.tokens:
            self.num_hits += 1

    def clear(self) -> None:
        """Drops all KV, with whatever a failed pass has left. Every claim must be placed again."""
        for slot in self.slots:
            if slot.owner:
                self._vacate(slot.owner)
            self.truncate(slot, 0)
        self._model.wipe()

    def truncate(self, slot: Slot, length: int) -> None:
        """Keeps at most `length` tokens. With 0 it also clears what the slot does not know of."""
        if length < len(slot.tokens) or length == 0:
            del slot.tokens[self._model.truncate(slot.index, length) :]
            if slot.shared and slot.shared[-1].end > len(slot.tokens):
                slot.shared = clipped(slot.shared, len(slot.tokens))
                self._num_free = None  # what it computes there again will take new cells
            while slot.num_saved > len(slot.tokens):
                slot.saved.pop()
            slot.saved_checkpoints = {at for at in slot.saved_checkpoints if at <= len(slot.tokens)}

    def extend(self, claim: Claim, slot: Slot, tokens: Sequence[int]) -> None:
        """Notes what a pass has added. The claim may have been closed while the pass ran."""
        slot.tokens += tokens
        claim.num_computed += len(tokens)
        if slot is claim.slot and len(slot.tokens) > claim.num_reserved:
            raise InvariantBroken("a slot outgrew the room that was set aside for it")
        if slot.owner is None or len(slot.tokens) % SAVING_STEP_TOKENS < len(tokens):
            self.changed.set()

    def export_kv(self, slot: Slot, start: int, end: int) -> bytes | None:
        """Returns the KV of positions [start, end), or None if the model no longer has them all."""
        data = self._model.save(slot.index, start, end)
        if data is None:
            self.mark_unsaveable(slot)
        return data

    def import_kv(
        self, claim: Claim, tokens: list[int], start: int, data: bytes | bytearray
    ) -> bool:
        """Loads `data`, the KV of `tokens` from `start` on. Returns whether the claim has it."""
        if len(tokens) > self._model.capacity:  # the block was saved under a longer context
            return False
        if grid_end := self._end_of_held_grid(claim, tokens, start):
            # The slot could be cut back only to that grid's start, so it keeps its own cells.
            start, data = grid_end, without_first_part(data)
        # A claim that is loading a prompt block by block keeps its room for the whole of it.
        slot = self.place(claim, max(claim.reserved_tokens, tokens, key=len), start)
        if slot is None or len(slot.tokens) != start:
            return False
        if not self._model.load(slot.index, data):
            self.truncate(slot, 0)
            return False
        slot.tokens += tokens[start:]
        claim.num_agreed = 0  # the block's end may be another text's
        return True

    def _end_of_held_grid(self, claim: Claim, tokens: list[int], index: int) -> int | None:
        """Returns the end of the M-RoPE grid around `index`, if the claim has all of its KV."""
        span = claim.images.next_span(index) if claim.images else None
        if not (span and span.columns and span.start < index):
            return None
        return span.end if span.end <= self.usable_length(claim, tokens) else None

    def export_checkpoint(self, slot: Slot, start: int, end: int) -> bytes | None:
        """Returns the checkpoint at `end` with the KV from `start`, or None if it was dropped."""
        if self._checkpointed is None:
            return None
        if end == len(slot.tokens):
            self._checkpointed.keep_end(slot.index)
        return self._checkpointed.save_checkpoint(slot.index, start, end)

    def append_saved(
        self,
        claim: Claim,
        start: int,
        tokens: Sequence[int],
        data: bytes | bytearray,
        is_checkpoint: bool = False,
    ) -> bool:
        """Adds a saved block, or at the end a checkpoint, to a slot with room, or returns False."""
        slot, model = claim.slot, self._checkpointed
        end = start + len(tokens)
        if not (slot and model and len(slot.tokens) == start and end <= claim.num_reserved):
            return False
        index = slot.index
        if not (
            model.load_checkpoint(index, end, data) if is_checkpoint else model.load(index, data)
        ):
            self.truncate(slot, 0)
            return False
        slot.tokens += tokens
        claim.num_agreed = 0
        return True

    # What the prefix cache has learned. These touch no KV, and need no lock.

    def mark_saved(self, slot: Slot, first: int, blocks: list[SavedBlock]) -> None:
        """Notes that the prefix cache holds the slot's `first` blocks, then these, and no more."""
        slot.saved[first:] = blocks
        slot.needs_cache_search = False

    def mark_checkpoint_saved(self, slot: Slot, position: int) -> None:
        slot.saved_checkpoints.add(position)

    def ask_for_cache_search(self, slot: Slot) -> None:
        slot.needs_cache_search = True

    def mark_unsaveable(self, slot: Slot) -> None:
        """Keeps the slot's KV from being saved until the slot has its next owner."""
        slot.is_unsaveable = True


def _text_of(slot: Slot) -> list[int]:
    return slot.owner.reserved_tokens if slot.owner else slot.tokens


def _reserve(claim: Claim, tokens: list[int]) -> None:
    claim.reserved_tokens = tokens
    claim.num_reserved = len(tokens)
    claim.num_agreed = len(tokens) if tokens is claim.text else 0
