"""Works out what a claim can reuse, where its tokens would go, and what would have to give way."""

from dataclasses import dataclass

from sdcpd.engine.kv.shared_prefixes import clipped, count_cells, lending
from sdcpd.engine.kv.slots import Claim, Slot
from sdcpd.engine.model import Model
from sdcpd.engine.rollback.checkpoints import NEAR_TOKENS, CheckpointedModel, plan_checkpoint
from sdcpd.token_lists import common_length

# A claim waits for a prefix that an earlier one is computing, if it spares this many tokens.
MIN_AWAITED_TOKENS = 32
# A running session that needs an idle slot's room takes this much more, for its next rounds.
SPARE_EVICTED_TOKENS = 32


@dataclass(frozen=True)
class Placement:
    """Where a claim's tokens would go, and what would have to give way to them."""

    slot: Slot
    # The slot that holds the first `num_reused` tokens already. It may be `slot` itself.
    source: Slot
    num_reused: int
    # Later claims that would lose their slots, and have to be placed again.
    preempted: list[Claim]
    # Idle slots that would be cut back, each with the length that it would keep.
    evicted: dict[Slot, int]
    # The positions that would then be free.
    num_free: int

    @property
    def overwritten(self) -> list[Slot]:
        """The slots whose KV would be lost, wholly or in part."""
        is_continued = self.slot is self.source and self.num_reused > 0
        return list(self.evicted) if is_continued else [self.slot, *self.evicted]


class KvPlanner:
    """The half of the KvPool that answers questions. It changes nothing, and so needs no lock."""

    def __init__(self, model: Model) -> None:
        self.slots = [Slot(index) for index in range(model.num_sequences)]
        self._model = model
        self._checkpointed = model if isinstance(model, CheckpointedModel) else None

    def usable_length(self, claim: Claim, tokens: list[int]) -> int:
        """Returns how long a prefix of `tokens` this claim has in memory, and need not compute."""
        if claim.slot:
            return self._usable_in(claim.slot, claim, tokens, len(tokens))
        return self._longest_prefix(claim, tokens, len(tokens))[1]

    def _usable_in(self, slot: Slot, claim: Claim, tokens: list[int], limit: int) -> int:
        """Returns how much of `tokens` a slot can give. The model must be able to go back there."""
        is_own = slot is claim.slot
        if not is_own and (claim.scope is None or slot.scope != claim.scope):
            return 0
        abilities = self._model.capabilities
        if slot.owner and not is_own and not abilities.can_share:
            return 0
        known = claim.num_agreed if is_own and tokens is claim.text else 0
        length = min(common_length(slot.tokens, tokens, known), limit)
        if claim.images and known < claim.images.spans[-1].end:
            # The first ids of two images may be the same, so their whole names are compared.
            foreign = claim.images.first_foreign(self._model.images_in(slot.index))
            length = min(length, foreign.start) if foreign else length
        if self._checkpointed:
            return self._checkpointed.reachable(slot.index, length)
        return length if abilities.can_cut_back or length == len(slot.tokens) else 0

    def next_checkpoint(self, claim: Claim, slot: Slot) -> tuple[bool, int]:
        """Returns whether the slot's next chunk takes a checkpoint, and where the next is due."""
        if self._checkpointed is None or claim.scope is None:
            return False, self._model.capacity + 1
        kept = self._checkpointed.checkpoints(slot.index)
        return plan_checkpoint(len(slot.tokens), claim.wanted_checkpoints, kept)

    def saveable_checkpoints(self, slot: Slot) -> set[int]:
        """Returns the positions of the slot's checkpoints that the prefix cache could take.

        An idle slot's end counts as one, since its chat's next turn may go on from there.
        """
        if self._checkpointed is None:
            return set()
        length = len(slot.tokens)
        kept = {at for at in self._checkpointed.checkpoints(slot.index) if at <= length}
        is_whole = slot.owner is None and self._checkpointed.reachable(slot.index, length) == length
        is_far = length - max(kept, default=0) > NEAR_TOKENS
        return kept | {length} if is_whole and is_far else kept

    def plan(self, claim: Claim, tokens: list[int], max_reused: int) -> Placement | None:
        """Makes room on paper for all of `tokens`, or returns None if the claim has to wait."""
        source, num_reused = self._longest_prefix(claim, tokens, max_reused)
        others = [slot.owner for slot in self.slots if slot.owner and slot.owner is not claim]
        others.sort(key=lambda other: other.rank)
        is_new = claim.slot is None
        if is_new and self._is_being_computed(claim, tokens[:max_reused], num_reused, others):
            return None

        spans = {slot: slot.shared for slot in self.slots}
        if is_new:
            spans[source] = lending(source.shared, num_reused)
        own = (clipped(spans[source], num_reused), len(tokens))
        # What the other slots would hold.
        lengths = {other.slot: other.num_reserved for other in others if other.slot}

        def excess() -> int:
            held = ((spans[slot], length) for slot, length in lengths.items())
            return count_cells([own, *held]) - self._model.capacity

        idle = self._idle_slots()
        preempted = []
        while len(lengths) == len(self.slots) or excess() > 0:
            if others[-1].rank < claim.rank:
                return None
            preempted.append(others.pop())
            idle.append(lengths.popitem()[0])

        slot = claim.slot or _choose_slot(source, num_reused, idle)
        idle = [each for each in idle if each is not slot and each.tokens]
        lengths |= {each: len(each.tokens) for each in idle}
        evicted = {}
        spare = 0 if is_new else SPARE_EVICTED_TOKENS
        for each in idle:
            if excess() <= 0:
                break
            lengths[each] = max(0, lengths[each] - excess() - spare)
            # If that was not enough, the rest is shared, and goes only when all holders let go.
            if excess() > 0 or not self._model.capabilities.can_cut_back:
                lengths[each] = 0
            evicted[each] = lengths[each]
        return Placement(slot, source, num_reused, preempted, evicted, -excess())

    def _longest_prefix(self, claim: Claim, tokens: list[int], limit: int) -> tuple[Slot, int]:
        """Returns the slot with the longest usable prefix, and that length. Idle ones win ties."""
        slots = [claim.slot] if claim.slot else self.slots
        lengths = {slot: self._usable_in(slot, claim, tokens, limit) for slot in slots}
        source = max(slots, key=lambda slot: (lengths[slot], slot.owner is None))
        return source, lengths[source]

    def _is_being_computed(
        self, claim: Claim, tokens: list[int], num_reused: int, others: list[Claim]
    ) -> bool:
        """Returns whether an earlier claim will soon have much more of `tokens` to lend."""
        if claim.scope is None or not self._model.capabilities.can_share:
            return False
        for other in others:
            if other.scope == claim.scope and other.rank < claim.rank and other.slot:
                common = common_length(other.reserved_tokens, tokens)
                # Past that point, a model with checkpoints has one there or never will.
                is_too_late = self._checkpointed and len(other.slot.tokens) >= common
                if common >= num_reused + MIN_AWAITED_TOKENS and not is_too_late:
                    return True
        return False

    def _idle_slots(self) -> list[Slot]:
        """Lists idle slots in eviction order: empty, of use to nobody, then least recently used."""
        idle = (slot for slot in self.slots if slot.owner is None)
        return sorted(idle, key=lambda slot: (bool(slot.tokens), bool(slot.scope), slot.idle_since))


def _choose_slot(source: Slot, num_reused: int, idle: list[Slot]) -> Slot:
    # Taking a slot over drops its tail, so one with a long tail only lends its start. This is what
    # keeps a chat's KV when its client asks for a title in between.
    has_long_tail = 2 * num_reused < len(source.tokens)
    return source if num_reused and source in idle and not has_long_tail else idle[0]
