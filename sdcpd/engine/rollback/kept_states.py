"""The lasting checkpoints of a model's sequences."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(eq=False)
class Checkpoint:
    """A copy of a recurrent state or a sliding window, as llama.cpp saves it."""

    state: bytes
    used_at: int = 0


class KeptStates:
    """Holds at most `limit` checkpoints, and drops the least recently used."""

    def __init__(self, num_sequences: int, limit: int) -> None:
        # By position. Each is replaced and never changed, since it is read during a pass.
        self._kept: list[dict[int, Checkpoint]] = [{} for _ in range(num_sequences)]
        self._limit = limit
        self._clock = itertools.count()

    def positions(self, sequence: int) -> Collection[int]:
        return self._kept[sequence].keys()

    def last(self, sequence: int, length: int) -> tuple[int, Checkpoint | None]:
        """Returns the position and checkpoint that are last up to `length`, or else 0 and None."""
        kept = self._kept[sequence]
        position = max((at for at in kept if at <= length), default=0)
        return position, kept.get(position)

    def note_use(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at = next(self._clock)

    def keep(self, sequence: int, position: int, checkpoint: Checkpoint) -> None:
        self.note_use(checkpoint)
        self._kept[sequence] = self._kept[sequence] | {position: checkpoint}
        every = {each for kept in self._kept for each in kept.values()}
        if len(every) > self._limit:
            oldest = min(every, key=lambda each: each.used_at)
            self._kept = [
                {at: each for at, each in kept.items() if each is not oldest} for kept in self._kept
            ]

    def inherit(self, source: int, sequence: int, length: int) -> None:
        """Leaves `sequence` with the checkpoints that `source` has up to `length`."""
        self._kept[sequence] = {at: each for at, each in self._kept[source].items() if at <= length}

    def drop_after(self, sequence: int, length: int) -> None:
        self.inherit(sequence, sequence, length)
