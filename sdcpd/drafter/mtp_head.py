"""A file's own head for multi-token prediction (MTP), run as a model of one layer.

Its input at a position is a token together with the hidden row of the position before. For a
committed token that is the target's row, and for a drafted one it is the head's own.

So what the KvPool and the Scheduler take for this model's tokens are entries: a token, and the key
of the target's row if there is one. A drafted token that is committed thereby becomes another
entry, and the pool has it computed again with the true row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest
from time import perf_counter

import numpy as np

from sdcpd.drafter.output_matrix import OutputMatrix
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.objects.hidden_rows import NO_KEY, HiddenRows, Rows
from sdcpd.protocol.messages import MAX_DRAFT_TOKENS
from sdcpd.protocol.sampling import Logits

_TOKEN_BITS = 32
# A sequence keeps the head's rows for this many last positions, which covers a whole draft.
KEPT_ROWS = MAX_DRAFT_TOKENS + 2


def entry_of(token: int, key: int = NO_KEY) -> int:
    return key << _TOKEN_BITS | token


def _key_and_token(entry: int) -> tuple[int, int]:
    return divmod(entry, 1 << _TOKEN_BITS)


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    # What the head gave, by position.
    own_rows: dict[int, Rows] = field(default_factory=dict)

    def start(self, length: int) -> "_Sequence":
        rows = {at: row for at, row in self.own_rows.items() if at < length}
        return _Sequence(self.tokens[:length], rows)


class MtpHead:
    """The head as a Model whose tokens are entries. A chunk may ask for one row of logits."""

    def __init__(self, layer: LlamaModel, output: OutputMatrix, target_rows: HiddenRows) -> None:
        self.vocabulary_size = layer.vocabulary_size
        self.capacity = layer.capacity
        self.num_sequences = layer.num_sequences
        self.capabilities = replace(layer.capabilities, can_save=False)
        self.busy_s = 0.0
        self.target_rows = target_rows
        self._layer = layer
        self._output = output
        self._sequences = [_Sequence() for _ in range(layer.num_sequences)]
        layer.hand_out_hidden_rows(self._keep_rows)

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        started = perf_counter()
        for parts in zip_longest(*map(_parts_of, chunks)):
            self._run_layer([part for part in parts if part])
        asking = [self._sequences[chunk.sequence] for chunk in chunks if chunk.num_logits]
        logits = np.empty((0, self.vocabulary_size), np.float32)
        if asking:
            rows = np.stack([each.own_rows[len(each.tokens) - 1] for each in asking])
            logits = self._output.logits(rows, [each.tokens for each in asking])
        self.busy_s += perf_counter() - started
        return np.split(logits, np.cumsum([chunk.num_logits for chunk in chunks[:-1]], dtype=int))

    def _run_layer(self, chunks: Sequence[Chunk]) -> None:
        inputs = iter(self._layer.hidden_inputs)
        plain = []
        for chunk in chunks:
            sequence = self._sequences[chunk.sequence]
            keys, tokens = zip(*map(_key_and_token, chunk.tokens), strict=True)
            for position, key in enumerate(keys, chunk.start):
                row = self.target_rows.get(key) if key else sequence.own_rows.get(position - 1)
                # Zeros are right at a text's start. They also stand in for an overwritten row.
                next(inputs)[:] = 0 if row is None else row
            # No logits, or llama.cpp would read the whole output matrix for them.
            plain.append(Chunk(chunk.sequence, chunk.start, tokens, 0))
        self._layer.forward(plain)

    def _keep_rows(self, chunk: Chunk, rows: Rows) -> None:
        sequence = self._sequences[chunk.sequence]
        sequence.tokens += chunk.tokens
        first_kept = len(sequence.tokens) - KEPT_ROWS
        new = enumerate(rows[-KEPT_ROWS:].copy(), max(chunk.start, first_kept))
        every = [*sequence.own_rows.items(), *new]
        sequence.own_rows = {at: row for at, row in every if at >= first_kept}

    def truncate(self, sequence: int, length: int) -> int:
        length = self._layer.truncate(sequence, length)
        self._sequences[sequence] = self._sequences[sequence].start(length)
        return length

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        length = self._layer.share_prefix(source, empty, length)
        self._sequences[empty] = self._sequences[source].start(length)
        return length

    def images_in(self, sequence: int) -> tuple[()]:
        return ()

    def wipe(self) -> None:
        self._layer.wipe()

    def save(self, sequence: int, start: int, end: int) -> None:
        """Saves nothing, since computing one layer again costs less than keeping it."""

    def load(self, sequence: int, data: bytes | bytearray) -> bool:
        return False

    def time_pass(self, num_rows: int, num_logits: int) -> float:
        """Times one pass in seconds, on sequence 0, which must be empty and is left so."""
        before = self.busy_s
        self.forward([Chunk(0, 0, [entry_of(0, key=1)] * num_rows, num_logits)])
        self.truncate(0, 0)
        return self.busy_s - before


def _parts_of(chunk: Chunk) -> list[Chunk]:
    """Splits a chunk before each entry that needs the head's own row from an earlier pass."""
    cuts = [n for n, entry in enumerate(chunk.tokens) if n and not _key_and_token(entry)[0]]
    return [
        Chunk(chunk.sequence, chunk.start + start, chunk.tokens[start:end], 0)
        for start, end in pairwise([0, *cuts, len(chunk.tokens)])
    ]
