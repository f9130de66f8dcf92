"""What the two kinds of model that go back by checkpoints have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Capabilities
from sdcpd.engine.rollback.kept_states import Checkpoint, KeptStates, unpack


class CheckpointKeeper(ABC):
    """The part of a CheckpointedModel that keeps, saves and loads lasting checkpoints.

    It holds at most `max_checkpoints` of them.
    """

    def __init__(self, model: LlamaModel, max_checkpoints: int) -> None:
        self.vocabulary_size = model.vocabulary_size
        self.capacity = model.capacity
        self.num_sequences = model.num_sequences
        self.capabilities = Capabilities(
            can_cut_back=False, can_share=True, can_save=True, is_exact=model.capabilities.is_exact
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

    def checkpoints(self, sequence: int) -> Collection[int]:
        return self._lasting.positions(sequence)

    def keep_end(self, sequence: int) -> None:
        length = self._length(sequence)
        if length and length not in self.checkpoints(sequence):
            self._lasting.keep(sequence, length, self._take_checkpoint(sequence))

    def save(self, sequence: int, start: int, end: int) -> bytes | None:
        return self._model.save(sequence, start, end)

    def load(self, sequence: int, data: bytes | bytearray) -> bool:
        return self._model.load(sequence, data)

    def save_checkpoint(self, sequence: int, start: int, end: int) -> bytes | None:
        return self._lasting.pack(sequence, end, self.save(sequence, start, end))

    def load_checkpoint(self, sequence: int, end: int, data: bytes | bytearray) -> bool:
        attention, checkpoint = unpack(data)
        if not (self.load(sequence, attention) and self._return_to(sequence, end, checkpoint)):
            return False
        self._lasting.keep(sequence, end, checkpoint)
        return True
