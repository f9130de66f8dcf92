"""What the roles need from a model. llama.py has the real one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sdcpd.protocol.sampling import Logits

MAX_PASS_ROWS = 256
# The size of each type of KV, as a share of float16's.
KV_SHARES = {"f16": 1.0, "q8_0": 34 / 64, "q4_0": 18 / 64}


@dataclass(frozen=True)
class Chunk:
    """Tokens to add at position `start` of a sequence; the last `num_logits` get logits."""

    sequence: int
    start: int
    tokens: Sequence[int]
    num_logits: int


class ModelFailed(Exception):
    pass


class Model(Protocol):
    vocabulary_size: int
    # Positions that all sequences share.
    capacity: int
    num_sequences: int
    can_cut_back: bool
    # Spent computing passes since it was loaded.
    busy_s: float

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        """One pass of at most MAX_PASS_ROWS tokens. Returns a 2-D array for each chunk."""

    def truncate(self, sequence: int, length: int) -> int:
        """Returns the length kept: `length`, or 0 if the state cannot be cut back to it."""

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        """Gives an empty sequence the start of another. Returns `length`, or 0 if it cannot."""

    def save(self, sequence: int, start: int, end: int) -> bytes | None:
        """The KV of positions [start, end), or None if the model no longer has them all."""

    def load(self, sequence: int, data: bytes | bytearray) -> bool:
        """Adds saved positions to a sequence that ends where they start."""
