"""Chooses the tokens that a drafter weighs, so that it need not read all of its output matrix.

That matrix is a fifth to over a half of a small model, and several times an MTP head. But a
vocabulary lists its tokens in about the order of their frequency, and a rare token that comes next
has usually come before. So a step weighs the first tokens and those of the recent text. The others
cannot be drafted, which never changes the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sdcpd.models.mtp import COMMON_TOKENS
from sdcpd.protocol.messages import BAN
from sdcpd.protocol.sampling import Logits

RECENT_TOKENS = 2048
# A language whose tokens come late in the vocabulary needs all of it. It shows in a share of rare
# tokens above this, among the last so many.
MAX_RARE_SHARE = 0.4
JUDGED_TOKENS = 128


class Shortlist(NamedTuple):
    """The first `num_common` tokens of the vocabulary, and the `rare` ones, in ascending order."""

    num_common: int
    rare: list[int]

    def ban_others(self, logits: Logits) -> None:
        kept = logits[:, self.rare]
        logits[:, self.num_common :] = BAN
        logits[:, self.rare] = kept


def shortlist_after(
    text: Sequence[int], vocabulary_size: int, num_common: int = COMMON_TOKENS
) -> Shortlist:
    rare = {token for token in text[-RECENT_TOKENS:] if token >= num_common}
    # Each counts once, or a template's few control tokens would decide for a short chat.
    latest = set(text[-JUDGED_TOKENS:])
    if num_common >= vocabulary_size or len(latest & rare) > MAX_RARE_SHARE * len(latest):
        return Shortlist(vocabulary_size, [])
    return Shortlist(num_common, sorted(rare))
