"""What the two kinds of model that go back by checkpoints have in common."""

import struct
from abc import abstractmethod
from collections.abc import Collection

import numpy as np

from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Capabilities, Chunk, ModelFailed
from sdcpd.engine.rollback.checkpoints import CheckpointedModel
from sdcpd.engine.rollback.kept_states import Checkpoint, KeptStates
from sdcpd.protocol.messages import ImageSpan
from sdcpd.protocol.sampling import Logits

# A saved checkpoint is this length of its attention KV, then that KV, and then the state.
_LENGTH = struct.Struct(">Q")


class CheckpointKeeper(CheckpointedModel):
    """The part of a CheckpointedModel that keeps, saves and loads up to `max_checkpoints`."""

    def __init__(self, model: LlamaModel, max_checkpoints: int) -> None:
        self.vocabulary_size = model.vocabulary_size
        self.capacity = model.capacity
        self.num_sequences = model.num_sequences
        self.capabilities = Capabilities(
            can_cut_back=False,
            can_share=model.can_copy_parts,
            can_save=model.can_copy_parts,
            is_exact=model.capabilities.is_exact,
        )
        self.end_of_turn = model.end_tokens()
        self._model = model
        self._lasting = KeptStates(model.num_sequences, max_checkpoints)

    @abstractmethod
    def _length(self, sequence: int) -> int: ...

    @abstractmethod
    def _take_checkpoint(self, sequence: int) -> Checkpoint:
        """Copies the state at the sequence's end."""

    @abstractmethod
    def _return_to(self, sequence: int, position: int, checkpoint: Checkpoint) -> bool:
        """Gives a sequence the state that was copied at `position`, or returns False."""

    @property
    def busy_s(self) -> float:
        return self._model.busy_s

    def images_in(self, sequence: int) -> tuple[ImageSpan, ...]:
        return self._model.images_in(sequence)

    def checkpoints(self, sequence: int) -> Collection[int]:
        return self._lasting.positions(sequence)

    def keep_end(self, sequence: int) -> None:
        length = self._length(sequence)
        is_new = length and length not in self.checkpoints(sequence)
        if is_new and self._model.can_cut_at(sequence, length):
            self._lasting.keep(sequence, length, self._take_checkpoint(sequence))

    def wipe(self) -> None:
        self._model.wipe()

    def save(self, sequence: int, start: int, end: int) -> bytes | None:
        return self._model.save(sequence, start, end)

    def load(self, sequence: int, data: bytes | bytearray) -> bool:
        return self._model.load(sequence, data)

    def save_checkpoint(self, sequence: int, start: int, end: int) -> bytes | None:
        attention = self.save(sequence, start, end)
        position, checkpoint = self._lasting.last(sequence, end)
        if attention is None or checkpoint is None or position != end:
            return None
        return b"".join((_LENGTH.pack(len(attention)), attention, checkpoint.state))

    def load_checkpoint(self, sequence: int, end: int, data: bytes | bytearray) -> bool:
        state_at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        attention = data[_LENGTH.size : state_at]
        checkpoint = Checkpoint(bytes(memoryview(data)[state_at:]))
        if not (self.load(sequence, attention) and self._return_to(sequence, end, checkpoint)):
            return False
        self._lasting.keep(sequence, end, checkpoint)
        return True

    def passes_self_check(self) -> bool:
        """Checks that each way back to a position gives its logits.

        llama.cpp has more kinds of memory than we can test. Sequences 0 and 1 must be empty.
        """

        def logits_after(sequence: int, length: int) -> Logits:
            if self.truncate(sequence, length) != length:
                raise ModelFailed("a position was lost")
            return self.forward([Chunk(sequence, length, [7], 1)])[0]

        try:
            self.forward([Chunk(0, 0, [1, 2, 3, 4], 0)])
            self.forward([Chunk(0, 4, [5], 0)])
            self.keep_end(0)
            expected = logits_after(0, 5)
            results = []
            if self._model.can_copy_parts:
                saved = (self.save(0, 0, 2), self.save_checkpoint(0, 2, 5))
                self.share_prefix(0, 1, 5)
                results.append(logits_after(1, 5))
                self.truncate(1, 0)
                if not (saved[0] and saved[1] and self.load(1, saved[0])):
                    return False
                self.load_checkpoint(1, 5, saved[1])
                results.append(logits_after(1, 5))
            results.append(logits_after(0, 5))
            if not self._model.is_recurrent or self._model.num_snapshots:  # it can drop a last row
                self.truncate(1, 0)
                self.forward([Chunk(1, 0, [1, 2, 3, 4], 0)])
                self.forward([Chunk(1, 4, [5, 6], 0)])
                results.append(logits_after(1, 5))
        except ModelFailed:
            return False
        finally:
            self.truncate(0, 0)
            self.truncate(1, 0)
        # llama.cpp's own kernels round differently in another batch, but by far less than this.
        allowed = 0 if self.capabilities.is_exact else 0.1 * np.std(expected)
        return all(np.std(result - expected) <= allowed for result in results)
