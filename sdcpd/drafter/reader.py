"""Decides how much of a session's text its draft model reads, and when.

Reading a long prompt can cost a draft model more than it wins in the whole answer, and nobody
knows beforehand how long that will be. But what comes next depends mostly on the latest text, and
lookup still sees all of it. So the model starts with an excerpt, the text's head and its tail, and
is given a longer one when the answer has earned that. The same lets it serve a text that is longer
than its own context.
"""

import contextlib
from collections.abc import Sequence

from sdcpd.clock import now
from sdcpd.drafter.controller import Controller
from sdcpd.drafter.draft_model import DraftModel
from sdcpd.engine.model import ModelFailed
from sdcpd.engine.scheduler import NoRoom

# The model reads in chunks of this size between rounds, so the stream never waits long.
CHUNK_TOKENS = 128
# A step reads this many tokens along with its own for little more.
SMALL_BACKLOG = 8
# An excerpt starts with the text's head, where instructions are, and which attention leans on.
# Whatever more of the start is in the cache comes free.
HEAD_SHARE = 0.25
MAX_HEAD_TOKENS = 64
SHORTEST_EXCERPT = 32
# A longer excerpt is read from its start, so it has to be this many times as long to be worth it.
WIDENING = 3


class Reader:
    """Keeps one session's draft model supplied with text. Its own counts are in target tokens."""

    def __init__(self, model: DraftModel, controller: Controller, text: Sequence[int]) -> None:
        self.model = model
        self._controller = controller
        self._text = list(text)
        # The model is shown the text before `_head_end`, and from `_tail_start` on.
        self._head_end = self._tail_start = 0
        # Whether the backlog has been judged worth reading, and is now being read.
        self._is_reading = False
        # All that fits, at first, since much of it may be in the cache.
        self._show(model.capacity)

    def extend(self, committed: Sequence[int]) -> None:
        self._text += committed
        self.model.extend(committed)

    @property
    def skipped(self) -> range:
        """The positions in the text that the model is not shown."""
        return range(self._head_end, self._tail_start)

    def _in_target_tokens(self, num_own: int) -> int:
        return num_own * (len(self._text) - len(self.skipped)) // max(1, self.model.length)

    def _show(self, length: int, num_held: int = 0) -> None:
        """Shows `length` tokens besides the text's first `num_held`, which need no reading."""
        self._head_end = max(num_held, min(MAX_HEAD_TOKENS, int(HEAD_SHARE * length)))
        tail_length = length + num_held - self._head_end
        self._tail_start = max(self._head_end, len(self._text) - tail_length)
        self.model.start_over(self._text, self.skipped)
        self._is_reading = False

    async def catch_up(self, committed: int, room: int, draft_limit: int) -> bool:
        """Says whether the model can draft this round. If it is far behind, it reads a chunk."""
        model = self.model
        if not model.can_draft:
            return False
        if not model.has_room_for(draft_limit):
            self._show(self._longest_excerpt)
            if not model.has_room_for(draft_limit):
                return False
        backlog = model.backlog()
        if not self._is_reading and (backlog > SMALL_BACKLOG or self.skipped):
            if not self._choose_text(backlog, self._controller.affordable_reading(committed, room)):
                return False
            backlog = model.backlog()
        self._is_reading = backlog > CHUNK_TOKENS
        if self._is_reading:
            await self._read(CHUNK_TOKENS)
        return model.can_draft and not self._is_reading

    @property
    def _longest_excerpt(self) -> int:
        """The most text that it may show, since sessions and their answers share a context."""
        return self._in_target_tokens(self.model.capacity // (2 * self._controller.num_sharing))

    def _choose_text(self, backlog: int, affordable: int) -> bool:
        """Changes the excerpt if need be. Returns whether the backlog is then worth reading."""
        longest = self._longest_excerpt
        num_held = self._in_target_tokens(self.model.length - backlog)
        num_held = min(num_held, self._head_end if self.skipped else num_held, longest // 2)
        length = min(self._in_target_tokens(affordable), longest - num_held)
        if backlog > max(SMALL_BACKLOG, affordable):
            if length < SHORTEST_EXCERPT:
                return False
            self._show(length, num_held)
        elif self.skipped:
            tail_length = len(self._text) - self._tail_start
            if length >= min(tail_length + len(self.skipped), WIDENING * tail_length):
                self._show(length, num_held)
        return True

    async def _read(self, num_tokens: int) -> None:
        self._controller.note_reading(num_tokens)
        started = now()
        with contextlib.suppress(NoRoom, ModelFailed):
            await self.model.read(num_tokens)
            row_s = (now() - started) / num_tokens / self._controller.num_sharing
            self._controller.stats.row_s.add_time(row_s)
