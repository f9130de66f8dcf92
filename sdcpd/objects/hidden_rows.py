"""The target's latest hidden rows, which a verifier leaves in shared memory for a drafter.

A row is referred to by a key that both sides work out from the text that leads up to it, so no
message has to carry anything. Nothing ever has to be taken back either: the rows of a rejected
draft have keys that nobody asks for. The memory belongs to `serve`, and outlasts both workers.

A missing or wrong row can only make a draft worse. The rows are those of the target's last layer,
and are not saved with cached KV.
"""

import hashlib
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sdcpd.objects.shared_memory import create_nameless_file

Keys = NDArray[np.uint64]
Rows = NDArray[np.float32]

# The table is a ring, in which each new row takes the place of the oldest.
NUM_ROWS = 4096
# A key covers this many tokens, so its cost does not grow with the context. Where a text repeats
# so many, the later row stands for both.
KEY_TOKENS = 32
# The key of the empty text, and of a place in the ring that holds no row.
NO_KEY = 0
# The file starts with the count of rows ever written, and a key for each place.
_HEADER_WORDS = 1 + NUM_ROWS


def table_bytes(width: int) -> int:
    return 8 * _HEADER_WORDS + 4 * NUM_ROWS * width


def create_table(width: int) -> int:
    """Creates an empty table for rows of `width` numbers, and returns its descriptor."""
    return create_nameless_file("hidden-rows", table_bytes(width))


def keys_of(scope: bytes | None, before: Sequence[int], tokens: Sequence[int]) -> Keys:
    """Returns the key of the text `before`, and then of that text after each of `tokens`."""
    text = np.array([*before[-KEY_TOKENS:], *tokens], np.uint64)
    padded = np.zeros(KEY_TOKENS + len(tokens), np.uint64)
    padded[len(padded) - len(text) :] = text + np.uint64(1)
    # Each scope has factors of its own, so that no session finds a row of another scope.
    factors = np.frombuffer(hashlib.shake_128(scope or b"").digest(8 * KEY_TOKENS), np.uint64)
    return sliding_window_view(padded, KEY_TOKENS) @ factors


class HiddenRows:
    """One process's view of the table. Only one process at a time may write."""

    def __init__(self, descriptor: int, is_writer: bool) -> None:
        memory = mmap.mmap(
            descriptor, 0, access=mmap.ACCESS_WRITE if is_writer else mmap.ACCESS_READ
        )
        header = np.frombuffer(memory, np.uint64, _HEADER_WORDS)
        self._num_written, self._keys = header[:1], header[1:]
        self._rows = np.frombuffer(memory, np.float32, offset=header.nbytes).reshape(NUM_ROWS, -1)

    def put(self, keys: Keys, rows: Rows) -> None:
        for key, row in zip(keys, rows, strict=True):
            place = int(self._num_written[0]) % NUM_ROWS
            # A row has no key while it is being written, in case this process dies meanwhile.
            self._keys[self._keys == key] = NO_KEY
            self._keys[place] = NO_KEY
            self._rows[place] = row
            self._keys[place] = key
            self._num_written += np.uint64(1)

    def has(self, keys: Keys) -> NDArray[np.bool_]:
        return np.asarray(np.isin(keys, self._keys) & (keys != NO_KEY))

    def get(self, key: int) -> Rows | None:
        """Returns a copy of the key's row, or None if it was never written or is overwritten."""
        place = int((self._keys == np.uint64(key)).argmax())
        row: Rows = self._rows[place].copy()
        return row if key != NO_KEY and int(self._keys[place]) == key else None
