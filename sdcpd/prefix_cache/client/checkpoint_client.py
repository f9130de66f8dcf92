"""The prefix cache for a model whose saved KV is of use only up to a checkpoint."""

import contextlib
from collections.abc import Sequence
from itertools import takewhile

from sdcpd.engine.kv.pool import Claim, Slot
from sdcpd.prefix_cache.blocks import (
    LAST_PIECE,
    MAX_BLOCK_BYTES,
    PIECE,
    Block,
    block_name,
    is_piece,
)
from sdcpd.prefix_cache.client.client import PrefixCacheClient
from sdcpd.prefix_cache.client.patience import Patience
from sdcpd.protocol.problems import Problem
from sdcpd.token_lists import common_length


class CheckpointClient(PrefixCacheClient):
    """Saves whole blocks of attention's KV as any model does, and then the checkpoints on them.

    A checkpoint holds the rest of the KV up to its position too, so there are no short blocks.
    The public methods here are the hooks that PrefixCacheClient names.
    """

    async def restore(self, claim: Claim, tokens: list[int], reference: str | None = None) -> None:
        """Loads the last saved checkpoint within `tokens`, if that is quicker than computing.

        The reference is of no use, since that checkpoint may lie anywhere before it.
        """
        if claim.scope is not None:
            with contextlib.suppress(Problem):
                chain = await self._ask_for_chain("checkpoint", claim.scope, tokens)
                await self._load_checkpoint(claim, claim.scope, tokens, chain)

    def saveable_length(self, slot: Slot) -> int:
        last = max(self._pool.saveable_checkpoints(slot), default=0)
        return self._last_block_start(last)

    def has_unsaved(self, slot: Slot) -> bool:
        return bool(self._unsaved_checkpoints(slot))

    async def saved_chain(self, scope: bytes, tokens: Sequence[int]) -> list[Block]:
        """Returns only the whole blocks, since a checkpoint hangs on the whole block before it."""
        chain = await super().saved_chain(scope, tokens)
        stored = [token for block in chain for token in block.tokens]
        num_whole = common_length(stored, list(tokens)) // self.block_tokens
        return list(takewhile(lambda block: not is_piece(block), chain[:num_whole]))

    async def save_next(self, slot: Slot) -> None:
        """Saves the first unsaved checkpoint, or the next block that it needs."""
        position = min(self._unsaved_checkpoints(slot), default=0)
        if slot.needs_cache_search:
            await self._find_saved(slot)
        elif slot.num_saved < self._last_block_start(position):
            await super().save_next(slot)
        elif position:
            await self._save_checkpoint(slot, position)

    def _last_block_start(self, position: int) -> int:
        return max(0, position - 1) // self.block_tokens * self.block_tokens

    def _unsaved_checkpoints(self, slot: Slot) -> set[int]:
        return self._pool.saveable_checkpoints(slot) - slot.saved_checkpoints

    def _position(self, scope: bytes, tokens: list[int], chain: list[Block]) -> int:
        """Returns the position of the chain's checkpoint, or 0 unless it is one of `tokens`."""
        parents = [self._root(scope), *(block.name for block in chain)]
        if [block.parent for block in chain] != parents[:-1] or not chain:
            return 0
        text = [token for block in chain for token in block.tokens if token < PIECE]
        return (
            len(text) if chain[-1].tokens[-1] == LAST_PIECE and tokens[: len(text)] == text else 0
        )

    async def _load_checkpoint(
        self, claim: Claim, scope: bytes, tokens: list[int], chain: list[Block]
    ) -> None:
        position = self._position(scope, tokens, chain)
        # What the slot holds cannot be joined to a later checkpoint, so all is loaded anew.
        num_gained = position - self._pool.usable_length(claim, tokens)
        gain_s = num_gained * self.scheduler.prefill_row_s
        num_bytes = sum(block.size for block in chain)
        if gain_s <= self._expected_load_s(num_bytes):
            return
        async with self._pool.lock:
            if not self._pool.place(claim, max(claim.reserved_tokens, tokens, key=len), 0):
                return
        start, pieces = 0, bytearray()
        patience = Patience(gain_s)
        for block in chain:
            patience.extend(gain_s * block.size / num_bytes)
            data = await self._fetch(scope, block, patience)
            if data is None:
                return
            if is_piece(block):
                pieces += data
                continue
            async with self._pool.lock:
                if not self._pool.append_saved(claim, start, block.tokens, data):
                    return
            start += len(block.tokens)
        async with self._pool.lock:
            self._pool.append_saved(claim, start, tokens[start:position], pieces, True)

    async def _save_checkpoint(self, slot: Slot, position: int) -> None:
        start = self._last_block_start(position)
        scope, tokens = slot.scope or b"", slot.tokens[:position]
        parent = slot.saved[start // self.block_tokens - 1].name if start else self._root(scope)

        def is_unchanged() -> bool:  # the slot may be cut back or reused at any wait
            return slot.scope == scope and slot.tokens[:position] == tokens

        chain = await self._ask_for_chain("checkpoint", scope, tokens)
        if self._position(scope, tokens, chain) < position:
            async with self._pool.lock:
                if not is_unchanged():
                    return
                with self._allowance.spending():
                    data = self._pool.export_checkpoint(slot, start, position)
            with self._allowance.spending():
                await self._offer_pieces(scope, parent, tuple(tokens[start:]), data or b"")
        if is_unchanged():
            self._pool.mark_checkpoint_saved(slot, position)

    async def _offer_pieces(
        self, scope: bytes, parent: str, tail: tuple[int, ...], data: bytes
    ) -> None:
        for offset in range(0, len(data), MAX_BLOCK_BYTES):
            end = offset + MAX_BLOCK_BYTES
            tokens = (*(() if offset else tail), PIECE if end < len(data) else LAST_PIECE)
            await self._offer(scope, parent, tokens, data[offset:end])
            parent = block_name(parent, tokens)
