"""An MTP head as one session uses it."""

from collections.abc import Sequence
from itertools import takewhile

from sdcpd.drafter.controller import Source
from sdcpd.drafter.draft import Draft
from sdcpd.drafter.draft_model import SiblingModel
from sdcpd.drafter.mtp_head import entry_of
from sdcpd.drafter.sampler import Guess, Sampler
from sdcpd.engine.scheduler import Scheduler
from sdcpd.objects.hidden_rows import KEY_TOKENS, NO_KEY, HiddenRows, keys_of

# Each token that lookup has drafted costs the head a pass of its own before it can go on.
MAX_LOOKED_UP_TOKENS = 3


class MtpModel(SiblingModel):
    """A head that reads the tokens for which the target's row is at hand, and skips the others.

    Rows are missing for KV that came from the cache after they were overwritten, and for all that
    a verifier on another host computes. The head can draft whenever it has the last token's.
    """

    def __init__(
        self, scheduler: Scheduler, scope: bytes | None, width: int, target_rows: HiddenRows
    ) -> None:
        super().__init__(scheduler, None, scope, width)
        # Each drafted token needs the head's own row for the one before it, and so a pass.
        self.can_read_ahead = False
        self._target_rows = target_rows
        self._forget_text()

    def _forget_text(self) -> None:
        super()._forget_text()
        self._latest_tokens: list[int] = []
        self.can_draft = False

    def _read_around(self, text: Sequence[int], skipped: range) -> None:
        self.extend(text[: skipped.start])
        # The keys come from the text as the target has read it.
        self._latest_tokens = list(text[: skipped.stop][-KEY_TOKENS:])
        self.extend(text[skipped.stop :])

    def extend(self, committed: Sequence[int]) -> None:
        if not committed:
            return
        keys = keys_of(self._claim.scope, self._latest_tokens, committed)[:-1]
        # The first token of a text needs no row.
        is_readable = (self._target_rows.has(keys) | (keys == NO_KEY)).tolist()
        self._settled += [
            entry_of(token, key)
            for token, key, reads in zip(committed, keys.tolist(), is_readable, strict=True)
            if reads
        ]
        self._latest_tokens = [*self._latest_tokens, *committed][-KEY_TOKENS:]
        self.can_draft = is_readable[-1]

    async def guess(self, draft: Draft, sampler: Sampler, expected: Sequence[int]) -> Guess | None:
        looked_up = takewhile(lambda step: step.source is Source.LOOKUP, reversed(draft.steps))
        if len(list(looked_up)) > MAX_LOOKED_UP_TOKENS:
            return None
        # An entry without a key is just its token.
        return await super().guess(draft, sampler, expected)
