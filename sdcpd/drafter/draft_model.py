"""The draft model as one session uses it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from sdcpd.drafter.draft import Draft
from sdcpd.drafter.sampler import Guess, Sampler
from sdcpd.engine.scheduler import NoRoom, Scheduler
from sdcpd.prefix_cache.client.client import PrefixCacheClient
from sdcpd.protocol.messages import BAN
from sdcpd.protocol.sampling import Logits


class DraftModel(ABC):
    """Follows a text in the target's tokens, and guesses which of them come next.

    A subclass keeps the text in the model's own tokens, in `_settled`, which may only grow. Counts
    of tokens are in those too. `width` is the target's number of logits.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        prefix_cache: PrefixCacheClient | None,
        scope: bytes | None,
        width: int,
    ) -> None:
        self.capacity = scheduler.model.capacity
        # Whether it has all that it needs to guess the next token.
        self.can_draft = True
        self._scheduler = scheduler
        self._prefix_cache = prefix_cache
        self._claim = scheduler.pool.open_claim(scope)
        self._width = width
        self._settled: list[int] = []
        self._num_announced = 0

    @abstractmethod
    def extend(self, committed: Sequence[int]) -> None: ...

    @abstractmethod
    async def guess(self, draft: Draft, sampler: Sampler) -> Guess | None:
        """Takes one step. Raises NoRoom, ModelFailed or GrammarFailed."""

    def start_over(self, text: Sequence[int], skipped: range) -> None:
        """Follows `text` from now on, without the positions in `skipped`."""
        # Only a claim without a slot looks through all of the memory for the text's start.
        self._scheduler.close_claim(self._claim)
        self._claim = self._scheduler.pool.open_claim(self._claim.scope)
        self._num_announced = 0
        self._forget_text()
        self._read_around(text, skipped)

    def _read_around(self, text: Sequence[int], skipped: range) -> None:
        self.extend([*text[: skipped.start], *text[skipped.stop :]])

    def _forget_text(self) -> None:
        self._settled = []

    @property
    def length(self) -> int:
        return len(self._settled)

    def has_room_for(self, draft_length: int) -> bool:
        return self.length + draft_length <= self.capacity

    def backlog(self) -> int:
        """Says how many tokens the model has to read before it can draft."""
        return self._scheduler.pool.backlog(self._claim, self._settled, ())

    async def restore(self) -> None:
        if self._prefix_cache:
            await self._prefix_cache.restore(self._claim, self._settled[:-1])

    async def read(self, num_tokens: int) -> None:
        """Reads the next part of the backlog. Raises NoRoom or ModelFailed."""
        end = min(self.capacity, self.length - self.backlog() + num_tokens)
        await self._scheduler.evaluate(self._claim, self._settled[:end], 0)

    async def _logits_after(self, tail: Sequence[int], num_rows: int) -> Logits:
        """Computes the logits after each of the last tokens of the settled text and `tail`."""
        if self.length + len(tail) > self.capacity:
            raise NoRoom
        return await self._scheduler.evaluate_draft(self._claim, self._settled, tail, num_rows)

    def pause(self) -> None:
        """Tells the scheduler that the draft is done, so that other sessions do not wait."""
        self._scheduler.stop_expecting(self._claim)

    def newly_saved_kv(self) -> str | None:
        """Returns a reference for a proposal's `draft_kv`, if more was saved since the last."""
        slot = self._claim.slot
        if self._prefix_cache is None or slot is None or slot.num_saved <= self._num_announced:
            return None
        self._num_announced = slot.num_saved
        return self._prefix_cache.last_saved(self._claim)

    def close(self) -> None:
        self._scheduler.close_claim(self._claim)


class SiblingModel(DraftModel):
    """A draft model with the target's vocabulary, though either may have more padding."""

    def extend(self, committed: Sequence[int]) -> None:
        self._settled += self._readable(committed)

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """Replaces the ids that our model lacks, which a target with more padding may commit."""
        known = self._scheduler.model.vocabulary_size
        return [token if token < known else 0 for token in tokens]

    async def guess(self, draft: Draft, sampler: Sampler) -> Guess | None:
        (logits,) = await self._logits_after(self._readable(draft.tokens), 1)
        if len(logits) < self._width:
            logits = np.pad(logits, (0, self._width - len(logits)), constant_values=BAN)
        logits = logits[: self._width]
        return sampler.pick(draft, draft.processor.apply(logits) if draft.processor else logits)
