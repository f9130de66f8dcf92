"""Lets a model whose windowed layers keep only their windows go back, share a prefix and save it.

A sequence can be cut back to wherever the window that ends there is still whole. Further back it
needs a checkpoint, which is a copy of such a window. Three habits of llama.cpp shape this module:

- Whenever it needs a cell, it takes any that lies outside its sequence's window, even if that
  window ends in a draft that is about to be rejected. It spares a cell that two sequences hold, so
  at those times the margin before each window is lent to a spare sequence.
- For the same reason, shared cells would fill the windows' memory for good. So sequences share
  only the KV of the other layers, and each has a copy of its window.
- It attends to a window with holes, and reports no error. So no pass starts on one.
"""

import contextlib
from collections.abc import Iterator, Sequence

from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk, ModelFailed
from sdcpd.engine.rollback.keeper import CheckpointKeeper
from sdcpd.engine.rollback.kept_states import Checkpoint
from sdcpd.models.kv_sizes import MARGIN_TOKENS
from sdcpd.protocol.sampling import Logits


class WindowedModel(CheckpointKeeper):
    """A CheckpointedModel whose checkpoints are copies of a sliding window."""

    def __init__(self, model: LlamaModel, max_checkpoints: int) -> None:
        super().__init__(model, max_checkpoints)
        # The positions that each sequence has in the windowed layers. It is our copy, since
        # llama.cpp must not be asked during a pass.
        self._held = [range(0)] * model.num_sequences

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        for chunk in chunks:
            is_at_end = chunk.start == self._held[chunk.sequence].stop
            if not (is_at_end and self._has_window(chunk.sequence, chunk.start)):
                raise ModelFailed(f"the window before position {chunk.start} is not whole")
            if chunk.takes_checkpoint:
                self.keep_end(chunk.sequence)
        with self._taking_cells():
            return self._model.forward(chunks)

    @contextlib.contextmanager
    def _taking_cells(self, emptied: int | None = None) -> Iterator[None]:
        """Guards the margins, but that of `emptied`, and then notes what each sequence has left."""
        margins = {}
        for sequence, held in enumerate(self._held):
            start = self._window_start(held.stop)
            if start > held.start and sequence != emptied:
                margins[sequence] = range(max(0, start - MARGIN_TOKENS), start)
        try:
            with self._model.pinning(margins):
                yield
        finally:
            self._held = [self._model.positions(each) for each in range(self.num_sequences)]

    def _window_start(self, position: int) -> int:
        """Returns the first position that a token at `position` sees."""
        return max(0, position - self._model.window + 1)

    def _has_window(self, sequence: int, length: int) -> bool:
        held = self._held[sequence]
        return held.start <= self._window_start(length) and length <= held.stop

    def reachable(self, sequence: int, length: int) -> int:
        if self._has_window(sequence, length):
            return length
        return self._lasting.last(sequence, length)[0]

    def truncate(self, sequence: int, length: int) -> int:
        if not self._has_window(sequence, length):
            length, checkpoint = self._lasting.last(sequence, length)
            if checkpoint is None or not self._return_to(sequence, length, checkpoint):
                length = 0
        return self._cut(sequence, length)

    def _cut(self, sequence: int, length: int) -> int:
        if not self._model.remove_from(sequence, length):
            raise ModelFailed("llama.cpp could not cut a sequence back")
        self._held[sequence] = self._model.positions(sequence)
        self._lasting.drop_after(sequence, length)
        return length

    def _return_to(self, sequence: int, position: int, checkpoint: Checkpoint) -> bool:
        self._lasting.note_use(checkpoint)
        with self._taking_cells(emptied=sequence):
            return self._model.set_state(sequence, checkpoint.state)

    def _copy_window(self, sequence: int, length: int) -> Checkpoint:
        return Checkpoint(self._model.get_window(sequence, self._window_start(length), length))

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        checkpoint: Checkpoint | None
        if length and self._has_window(source, length):
            checkpoint = self._copy_window(source, length)
        else:
            length, checkpoint = self._lasting.last(source, length)
        if checkpoint is None:
            return 0
        self._model.copy_attention(source, empty, 0, length)
        self._lasting.inherit(source, empty, length)
        return length if self._return_to(empty, length, checkpoint) else self._cut(empty, 0)

    def _length(self, sequence: int) -> int:
        return self._held[sequence].stop

    def _take_checkpoint(self, sequence: int) -> Checkpoint:
        return self._copy_window(sequence, self._length(sequence))
