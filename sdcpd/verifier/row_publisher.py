"""Puts the hidden rows of a verifier's passes where an MTP drafter finds them."""

from collections.abc import Sequence
from itertools import islice

from sdcpd.engine.kv.pool import Slot
from sdcpd.engine.model import Chunk
from sdcpd.objects.hidden_rows import KEY_TOKENS, HiddenRows, Rows, keys_of
from sdcpd.protocol.images import FIRST_IMAGE_ID


class RowPublisher:
    """Listens to the model, and publishes each chunk's rows under the keys of their text.

    It runs inside a pass, during which no slot changes.
    """

    def __init__(self, table: HiddenRows, slots: Sequence[Slot]) -> None:
        self._table = table
        self._slots = slots
        # For each sequence, the end of what it was last given.
        self._latest_tokens: dict[int, list[int]] = {}

    def publish(self, chunk: Chunk, rows: Rows) -> None:
        slot = self._slots[chunk.sequence]
        # A model with checkpoints may compute a chunk in parts, of which the slot knows only later.
        is_later_part = chunk.start > len(slot.tokens)
        before = self._latest_tokens[chunk.sequence] if is_later_part else _latest_text(slot.tokens)
        self._table.put(keys_of(slot.scope, before, chunk.tokens)[1:], rows)
        self._latest_tokens[chunk.sequence] = [*before, *chunk.tokens][-KEY_TOKENS:]


def _latest_text(tokens: Sequence[int]) -> list[int]:
    """Returns the tokens that a key covers. The drafter reads no images, so they are left out."""
    text = (token for token in reversed(tokens) if token < FIRST_IMAGE_ID)
    return list(islice(text, KEY_TOKENS))[::-1]
