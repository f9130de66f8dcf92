"""Where a recurrent state, or a sliding window, is worth keeping.

A model with either cannot go back to any token, but only to a checkpoint: a copy of it that was
taken there. A copy is megabytes, so they are taken only where conversations part.
"""

from collections.abc import Collection, Container, Sequence
from typing import Protocol, runtime_checkable

from sdcpd.engine.model import Model
from sdcpd.protocol.messages import ImageSpan

# A checkpoint this close before a position serves it too. Computing the tokens between again
# costs less than another checkpoint, and the extra pass that it needs.
NEAR_TOKENS = 16
# A long text has one at each multiple of this, for an edit in its middle and for a failover.
PERIOD_TOKENS = 2048
# Text that is continued may have its last tokens cut differently.
UNSTABLE_END_TOKENS = 4


@runtime_checkable
class CheckpointedModel(Model, Protocol):
    """A Model that goes back to a position by restoring a copy of its state.

    `save` and `load` cover full attention alone, which is of use only up to a checkpoint.
    """

    # The tokens that end a message.
    end_of_turn: frozenset[int]

    def checkpoints(self, sequence: int) -> Collection[int]:
        """Returns the positions of a sequence's lasting checkpoints. Safe during a pass."""

    def reachable(self, sequence: int, length: int) -> int:
        """Returns the length that `truncate` would keep. Safe during a pass."""

    def keep_end(self, sequence: int) -> None:
        """Takes a checkpoint where the sequence ends."""

    def save_checkpoint(self, sequence: int, start: int, end: int) -> bytes | None:
        """Returns the checkpoint at `end` with the attention KV from `start`, or None if gone."""

    def load_checkpoint(self, sequence: int, end: int, data: bytes | bytearray) -> bool:
        """Adds what `save_checkpoint` gave to a sequence that ends at its `start`."""


def parting_points(prompt: Sequence[int], end_of_turn: Container[int]) -> set[int]:
    """Returns the positions at which later prompts are likely to differ from this one.

    They lie after the first message, which has the system prompt and the tools, and around the
    last.
    """
    ends = [position for position, token in enumerate(prompt, 1) if token in end_of_turn]
    return {*ends[:1], *ends[-2:], len(prompt) - UNSTABLE_END_TOKENS}


def points_after_images(spans: Sequence[ImageSpan]) -> set[int]:
    """Returns the last tile's end, for another question, and those of tiles that cover a period's.

    A checkpoint cannot always be taken inside a tile.
    """
    covering = (span for span in spans if span.start // PERIOD_TOKENS < span.end // PERIOD_TOKENS)
    return {span.end for span in (*covering, spans[-1])}


def plan_checkpoint(start: int, wanted: Collection[int], kept: Collection[int]) -> tuple[bool, int]:
    """Returns whether a chunk from `start` should take a checkpoint, and where the next is due."""
    next_period = -(-start // PERIOD_TOKENS) * PERIOD_TOKENS
    due = [
        position
        for position in (*wanted, next_period, next_period + PERIOD_TOKENS)
        if position >= start and not any(0 <= position - each <= NEAR_TOKENS for each in (0, *kept))
    ]
    later = [position for position in due if position - start > NEAR_TOKENS]
    return len(later) < len(due), min(later, default=start + PERIOD_TOKENS)
