"""What goes into llama.cpp's pass and what comes out, with little work for each row."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdcpd.engine.library import llama
from sdcpd.engine.model import Chunk, ImageRows, ModelFailed
from sdcpd.models.kv_sizes import MAX_PASS_ROWS
from sdcpd.protocol.sampling import Logits

# It waits for a GPU to finish the pass. The bindings' own form gives a pointer object, which is
# slow to make and to read.
logits_address = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(
    ("llama_get_logits", llama._lib)
)


class Batch:
    """One `llama_batch`, in `native`, which is filled anew for each pass."""

    def __init__(self) -> None:
        self.native: Any = llama.llama_batch_init(MAX_PASS_ROWS, 0, 1)
        # ctypes would make a new object at each use of a member.
        self._tokens, self._positions = self.native.token, self.native.pos
        self._gets_logits = self.native.logits
        self._sequences = self.native.seq_id[:MAX_PASS_ROWS]
        for row in range(MAX_PASS_ROWS):
            self.native.n_seq_id[row] = 1

    def fill(self, chunks: Sequence[Chunk], width: int, position: Callable[[int, int], int]) -> int:
        """Writes the chunks' rows, each padded to `width`, and returns their number.

        `position` gives llama.cpp's position for a sequence and an index in it.
        """
        row = 0
        for chunk in chunks:
            length, start = len(chunk.tokens), position(chunk.sequence, chunk.start)
            if row + max(width, length) > MAX_PASS_ROWS:
                raise ModelFailed(f"a pass has at most {MAX_PASS_ROWS} rows")
            for offset in range(max(width, length)):
                self._tokens[row] = chunk.tokens[min(offset, length - 1)]
                self._positions[row] = start + offset
                self._sequences[row][0] = chunk.sequence
                self._gets_logits[row] = length - chunk.num_logits <= offset < length
                row += 1
        self.native.n_tokens = row
        return row

    def close(self) -> None:
        self.native.embd = None  # any such memory is its owner's
        llama.llama_batch_free(self.native)


class ImageBatch:
    """A `llama_batch`, in `native`, for some rows of one image. It has no tokens and no logits."""

    def __init__(self, max_rows: int) -> None:
        self._sequence = llama.llama_seq_id()
        self.native: Any = llama.llama_batch(
            n_seq_id=(ctypes.c_int32 * max_rows)(*[1] * max_rows),
            seq_id=(ctypes.POINTER(llama.llama_seq_id) * max_rows)(
                *[ctypes.pointer(self._sequence)] * max_rows
            ),
            logits=(ctypes.c_int8 * max_rows)(),
        )
        self._max_rows = max_rows

    def fill(self, sequence: int, start: int, image: ImageRows, rows: range) -> None:
        """Points at these rows of an image whose first lies at position `start`."""
        if len(rows) > self._max_rows:
            raise ModelFailed(f"a pass has at most {self._max_rows} rows of an image")
        indices = np.arange(rows.start, rows.stop)
        positions = [start + indices]
        if columns := image.span.columns:
            # M-RoPE takes all rows' times, then their lines, their columns, and one unused part.
            line, column = np.divmod(indices, columns)
            positions = [np.full(len(rows), start), start + line, start + column, 0 * indices]
        self._positions = np.concatenate(positions).astype(np.int32)
        self._sequence.value = sequence
        self.native.n_tokens = len(rows)
        self.native.pos = self._positions.ctypes.data_as(ctypes.POINTER(llama.llama_pos))
        address = image.rows[rows.start :].ctypes.data
        self.native.embd = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))


def logits_of(chunks: Sequence[Chunk], address: int, vocabulary_size: int) -> list[Logits]:
    """Divides a pass's logits among its chunks, and copies those that are not only borrowed."""
    results = []
    for chunk in chunks:
        rows = _rows_at(address, chunk.num_logits, vocabulary_size)
        results.append(rows if chunk.borrows_logits else rows.copy())
        address += rows.nbytes
    return results


@functools.lru_cache(4 * MAX_PASS_ROWS)
def _rows_at(address: int, num_rows: int, width: int) -> Logits:
    """Returns a view of llama.cpp's memory, which seldom moves."""
    floats = (ctypes.c_float * (num_rows * width)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(num_rows, width)
