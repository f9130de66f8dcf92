"""Shrinks a team of threads while other programs take its cores, and grows it again afterwards.

A pass has hundreds of barriers, and each waits for the work that every thread has in hand. One
thread without a core therefore stops them all, and the team is quicker without it. A CPU quota
looks the same from here, as does a host that is busy with other virtual machines.
"""

import ctypes
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise

import psutil

# The team is judged after this much computing, which spans many of the system's time slices.
WINDOW_S = 0.08
# A team that has just grown is judged sooner, since it is slow if it has grown in vain.
TRIAL_S = 0.025
# A smaller team must promise at least the same work, less this much of a core: threads that keep
# losing their cores also lose what they had in the caches.
MARGIN_CORES = 0.15
# It tries more threads once this much of a core has been idle in each of so many windows. One
# window would not do, since it may span a pause between requests.
IDLE_CORES, IDLE_WINDOWS = 0.6, 2
# But a quota leaves cores idle too. So after shrinking it first waits for so many windows, and
# failed tries lengthen that wait until they take a small share of the time.
MIN_PATIENCE, MAX_PATIENCE = 2, 32
LONGEST_WAIT_S = 10
# Some sandboxes report no idle time, so after this much longer it tries anyway.
BLIND_WAIT_S = 30


class Usage(ctypes.Structure):
    """Mirrors `struct usage` in team.c: sums over the passes since it was cleared.

    `wall_ns` is how long they took. `useful_ns` is the time for which their threads ran, without
    spinning that came to nothing. `coreless_ns` counts a pass's time once for each thread that lost
    its core in it.
    """

    _fields_ = (
        ("wall_ns", ctypes.c_int64),
        ("useful_ns", ctypes.c_int64),
        ("coreless_ns", ctypes.c_int64),
    )


def idle_seconds() -> float:
    """Returns the time for which all the machine's processors together have been idle."""
    times = psutil.cpu_times()
    return float(times.idle + getattr(times, "iowait", 0))


class TeamSize:
    """Chooses the count of threads for each pass, from how the last passes fared."""

    def __init__(
        self,
        usage: Usage,
        clock: Callable[[], float] = time.monotonic,
        idle_clock: Callable[[], float] = idle_seconds,
    ) -> None:
        self._usage = usage
        self._clock = clock
        self._idle_clock = idle_clock
        self._size = 1
        # The most threads that have been found to keep their cores, or None if all have.
        self._limit: int | None = None
        self._patience = MIN_PATIENCE
        self._next_try = -math.inf
        self._growth = 1
        self._is_stalled = False
        # The size from which it has just grown, until the new one is judged.
        self._grown_from: int | None = None
        # Both clocks at the ends of the latest windows since it shrank.
        self._readings: deque[tuple[float, float]] = deque(maxlen=IDLE_WINDOWS + 1)

    def for_next_pass(self, most: int) -> int:
        """Returns how many threads to use, out of the `most` that the pass is allowed."""
        if self._usage.wall_ns >= 1e9 * (TRIAL_S if self._grown_from else WINDOW_S):
            self._judge(most)
            self._clear_usage()
        size = min(most, self._limit or most)
        if size != self._size:
            self._clear_usage()
        self._size = size
        return size

    def _judge(self, most: int) -> None:
        usage = self._usage
        grown_from, self._grown_from = self._grown_from, None
        useful_cores = usage.useful_ns / usage.wall_ns
        num_coreless = round(usage.coreless_ns / usage.wall_ns)
        # Under a quota every thread stops at once, which does not say how many would not.
        smaller = max(self._size - num_coreless, math.ceil(self._size / 2))
        was_stalled = self._is_stalled
        self._is_stalled = smaller < self._size and useful_cores < smaller + MARGIN_CORES
        if self._is_stalled:
            # One bad window may be a hiccup, after which a smaller team would only be slower.
            if was_stalled or grown_from:
                self._shrink_to(min(grown_from or smaller, self._size - 1))
        elif self._limit is None:
            self._patience = max(self._patience // 2, MIN_PATIENCE)
        elif self._is_time_to_grow():
            self._grown_from, larger = self._limit, self._limit + self._growth
            self._limit = larger if larger < most else None
            self._growth *= 2

    def _shrink_to(self, size: int) -> None:
        wait_s = self._patience * max(WINDOW_S, self._usage.wall_ns / 1e9)
        self._limit, self._growth = size, 1
        self._next_try = self._clock() + min(wait_s, LONGEST_WAIT_S)
        self._patience = min(2 * self._patience, MAX_PATIENCE)
        self._readings.clear()

    def _is_time_to_grow(self) -> bool:
        now = self._clock()
        self._readings.append((now, self._idle_clock()))
        num_idle = sum(
            idle_after - idle_before > IDLE_CORES * (after - before)
            for (before, idle_before), (after, idle_after) in pairwise(self._readings)
        )
        return now >= self._next_try + (0 if num_idle == IDLE_WINDOWS else BLIND_WAIT_S)

    def _clear_usage(self) -> None:
        self._usage.wall_ns = self._usage.useful_ns = self._usage.coreless_ns = 0
