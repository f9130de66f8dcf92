"""The ways of tuning our kernels that are timed, and the choice that several trials make."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sdcpd.config.tuning import Tuning

# Streams, and bytes of prefetching. Which is quickest differs even among one maker's processors.
READINGS: tuple[tuple[Literal[1, 2, 4, 8], int], ...] = (
    (1, 2048),
    (1, 4096),
    (2, 1024),
    (2, 2048),
    (4, 512),
    (4, 1280),
    (8, 320),
    (8, 640),
)
STEP_ROWS: tuple[Literal[4, 5], ...] = (4, 5)
# Two threads go on sleeping in turn, once one has slept, unless they spin for longer than waking
# takes. Spinning for much longer only wastes a core when the awaited thread has none.
SPINS_A_WAKING = 8
MIN_SPIN_US, MAX_SPIN_US = 50, 1000

Positive = Annotated[float, Meta(gt=0)]


class TuningTrial(Struct, frozen=True):
    """Each way's time, as a share of the median way's in the same round, and so of any load."""

    taken_at: float
    readings: Annotated[list[Positive], Meta(min_length=len(READINGS), max_length=len(READINGS))]
    steps: Annotated[list[Positive], Meta(min_length=len(STEP_ROWS), max_length=len(STEP_ROWS))]
    waking_us: float


def relative_times(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Gives each way's median over the rounds, after every round is scaled to a median of 1."""
    scaled = [[time / statistics.median(times) for time in times] for times in rounds]
    return [statistics.median(times) for times in zip(*scaled, strict=True)]


def best_tuning(trials: Sequence[TuningTrial]) -> Tuning:
    """Chooses by the median of the trials, so that most of them outvote one that was disturbed."""

    def quickest(rounds: list[list[float]]) -> int:
        times = relative_times(rounds)
        return times.index(min(times))

    streams, prefetch_bytes = READINGS[quickest([trial.readings for trial in trials])]
    step_rows = STEP_ROWS[quickest([trial.steps for trial in trials])]
    spin_us = round(SPINS_A_WAKING * statistics.median(trial.waking_us for trial in trials))
    return Tuning(streams, prefetch_bytes, step_rows, min(max(spin_us, MIN_SPIN_US), MAX_SPIN_US))
