"""Lets a hybrid or recurrent model take drafts back, share a prefix and save it.

Attention keeps something for every position, but a recurrent layer has only its latest state. There
are two ways back. A checkpoint is a copy of the state that we hold. A snapshot is one that
llama.cpp keeps, in some architectures, for each row of a sequence's last pass, if that was short.

The pinned llama.cpp gives wrong logits, and no error, in two cases that this module must avoid:

- A call with several sequences may move any sequence's state and leave its snapshots behind. So
  such a call ends all earlier snapshots, and its chunks are padded to one length, or llama.cpp
  would split it into several.
- Copying a sequence after a rollback copies the state from before it. So a state never passes to
  another sequence by that copy, but always as a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk, ModelFailed
from sdcpd.engine.rollback.keeper import CheckpointKeeper
from sdcpd.engine.rollback.kept_states import Checkpoint
from sdcpd.models.kv_sizes import MAX_PASS_ROWS
from sdcpd.protocol.sampling import Logits

# Tokens that were accepted before a rejected one are computed again as extra rows of the next
# pass. Beyond this many they get a pass of their own, so that the checkpoint can move on.
MAX_REPLAYED_ROWS = 6


@dataclass
class _Sequence:
    length: int = 0
    # Rows beyond `length` that llama.cpp still holds. A rollback can be done only once, so they
    # wait to go together with the rejected tokens.
    num_padded: int = 0
    # The least length that snapshots can restore, if there are any.
    snapshots_from: int | None = None
    # From before its latest guesses, if snapshots did not cover them.
    before_guesses: tuple[int, Checkpoint] | None = None


class RecurrentModel(CheckpointKeeper):
    """A CheckpointedModel whose checkpoints are copies of a recurrent state."""

    def __init__(self, model: LlamaModel, max_checkpoints: int) -> None:
        super().__init__(model, max_checkpoints)
        self._sequences = [_Sequence() for _ in range(model.num_sequences)]

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        self._drop_padding()
        results: dict[int, Logits] = {}
        rounds = []
        for chunk in map(self._prepare, chunks):
            if chunk.num_logits and len(chunk.tokens) <= self._model.num_snapshots + 1:
                rounds.append(chunk)
            else:  # a call with one sequence disturbs no other
                (results[chunk.sequence],) = self._decode([chunk.owning_logits()])
        most = MAX_PASS_ROWS // (self._model.num_snapshots + 1)
        for first in range(0, len(rounds), most):
            group = rounds[first : first + most]
            if first + most < len(rounds):
                group = [chunk.owning_logits() for chunk in group]
            results |= zip((chunk.sequence for chunk in group), self._decode(group), strict=True)
        return [results[chunk.sequence] for chunk in chunks]

    def _prepare(self, chunk: Chunk) -> Chunk:
        """Takes the checkpoints that a chunk needs, and returns what is left of it to compute."""
        if chunk.takes_checkpoint:
            self.keep_end(chunk.sequence)
        end = chunk.start + len(chunk.tokens)
        if chunk.first_guess is None or not chunk.start <= chunk.first_guess < end:
            return chunk
        covered = self._model.num_snapshots + 1
        num_settled = min(chunk.first_guess, end - chunk.num_logits) - chunk.start
        if len(chunk.tokens) - num_settled <= covered < len(chunk.tokens) and covered > 1:
            return self._without_start(chunk, num_settled)
        if num_settled > MAX_REPLAYED_ROWS:
            chunk = self._without_start(chunk, num_settled)
        if len(chunk.tokens) > covered or chunk.first_guess == chunk.start:
            sequence = self._sequences[chunk.sequence]
            if self._checkpoint_for(chunk.sequence, chunk.start)[0] < chunk.start:
                sequence.before_guesses = (chunk.start, self._take_checkpoint(chunk.sequence))
        return chunk

    def _without_start(self, chunk: Chunk, count: int) -> Chunk:
        self._decode([Chunk(chunk.sequence, chunk.start, chunk.tokens[:count], 0)])
        return replace(chunk, start=chunk.start + count, tokens=chunk.tokens[count:])

    def _decode(self, chunks: list[Chunk]) -> list[Logits]:
        width = max(len(chunk.tokens) for chunk in chunks)
        if len(chunks) > 1:
            self._drop_padding()
            for sequence in self._sequences:
                sequence.snapshots_from = None
        results = self._model.forward(chunks, width)
        for chunk in chunks:
            sequence = self._sequences[chunk.sequence]
            sequence.length = chunk.start + len(chunk.tokens)
            sequence.num_padded = width - len(chunk.tokens)
            has_snapshots = width <= self._model.num_snapshots + 1 and not chunk.image
            sequence.snapshots_from = chunk.start + 1 if has_snapshots else None
        return results

    def _drop_padding(self) -> None:
        for index, sequence in enumerate(self._sequences):
            if sequence.num_padded:
                self._roll_back(index, sequence.length)

    def _roll_back(self, index: int, length: int) -> None:
        sequence = self._sequences[index]
        sequence.length, sequence.num_padded, sequence.snapshots_from = length, 0, None
        if not self._model.remove_from(index, length):
            raise ModelFailed("llama.cpp could not restore a snapshot")

    def _checkpoint_for(self, index: int, length: int) -> tuple[int, Checkpoint | None]:
        """Returns the last checkpoint up to `length`, lasting or not, after its position."""
        lasting = self._lasting.last(index, length)
        passing = self._sequences[index].before_guesses
        return passing if passing and lasting[0] < passing[0] <= length else lasting

    def reachable(self, sequence: int, length: int) -> int:
        held = self._sequences[sequence]
        snapshots_from = held.snapshots_from
        if length == held.length or (snapshots_from and snapshots_from <= length < held.length):
            return length
        return self._checkpoint_for(sequence, length)[0]

    def truncate(self, sequence: int, length: int) -> int:
        held = self._sequences[sequence]
        length = self.reachable(sequence, length)
        self._lasting.drop_after(sequence, length)
        if length == 0:
            self._sequences[sequence] = _Sequence()
            return self._model.truncate(sequence, 0)
        way_back = self._checkpoint_for(sequence, length)
        if held.snapshots_from and held.snapshots_from <= length < held.length:
            self._roll_back(sequence, length)
        elif length != held.length and not self._return_to(sequence, *way_back):
            return self.truncate(sequence, 0)
        if held.before_guesses and held.before_guesses[0] > length:
            held.before_guesses = None
        return length

    def _return_to(self, sequence: int, position: int, checkpoint: Checkpoint | None) -> bool:
        if checkpoint is None or not self._model.set_state(sequence, checkpoint.state):
            return False
        self._lasting.note_use(checkpoint)
        held = self._sequences[sequence]
        held.length, held.num_padded, held.snapshots_from = position, 0, None
        return self._model.remove_from(sequence, position)

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        if not self.capabilities.can_share:
            return 0
        if length == self._sequences[source].length:
            self.keep_end(source)
        length, checkpoint = self._checkpoint_for(source, length)
        if checkpoint is None:
            return 0
        self._model.copy_attention(source, empty, 0, length)
        self._lasting.inherit(source, empty, length)
        self._sequences[empty] = _Sequence()
        return length if self._return_to(empty, length, checkpoint) else self.truncate(empty, 0)

    def _length(self, sequence: int) -> int:
        return self._sequences[sequence].length

    def _take_checkpoint(self, sequence: int) -> Checkpoint:
        held = self._sequences[sequence]
        if held.num_padded:
            self._roll_back(sequence, held.length)
        return Checkpoint(self._model.get_state(sequence))

    def with_replays(self, pass_us: tuple[int, ...]) -> tuple[int, ...]:
        """Adds to each pass's cost that of replaying half its rows, unless snapshots cover them."""
        return tuple(
            cost + pass_us[index // 2] * (index > self._model.num_snapshots)
            for index, cost in enumerate(pass_us)
        )
