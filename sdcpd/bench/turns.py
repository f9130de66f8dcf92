"""The order and the number of a benchmark's measurements."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

# Fewer give no interval, so these are taken whatever the limit.
MIN_STEPS = 2


def in_turn(contenders: Sequence[T], step: int) -> list[T]:
    """Rotates the order with each step, so that a machine's drift falls on all alike."""
    first = step % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def paced(steps: Sequence[T], limit_s: float | None) -> Iterator[tuple[int, T]]:
    """Numbers the steps and reports progress. It leaves out those that would end too late."""
    started = time.monotonic()
    for index, step in enumerate(steps):
        spent_s = time.monotonic() - started
        if limit_s is not None and index >= MIN_STEPS and spent_s + spent_s / index > limit_s:
            print(f"Time is up after {index} of {len(steps)} steps", file=sys.stderr, flush=True)
            return
        print(f"Step {index + 1} of {len(steps)}", file=sys.stderr, flush=True)
        yield index, step
