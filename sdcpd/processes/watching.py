"""Looks at a process from outside: whether it has hung or is merely slow, and what it holds."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from enum import Enum

import psutil

# Time is counted in looks, not read from a clock, so a machine that has slept finds nothing hung.
LOOK_PERIOD_S = 0.5
# A process that has work, and gets no processor time at all for this long, is frozen.
FROZEN_S = 10
# One that is loading a model gets longer, because it may be waiting for a slow disk.
FROZEN_LOAD_S = 60


class Hang(Enum):
    """The ways in which a process hangs. Each value is the reason that the log gives."""

    FROZEN = "it froze"
    OVERDUE = "it ran for too long at one piece of work"


@contextlib.contextmanager
def watching(
    pid: int, on_hang: Callable[[Hang], None], frozen_s: float, limit_s: float = math.inf
) -> Iterator[None]:
    """Calls `on_hang` if the process is idle for `frozen_s`, or the block lasts for `limit_s`.

    Nearly every block is over before the first look, and so costs no system call.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def look(watched_s: float, idle_s: float, used_before_s: float | None) -> None:
        nonlocal timer
        try:
            times = psutil.Process(pid).cpu_times()
        except psutil.Error:
            return  # Whoever waits for the process is about to learn that it has ended.
        used_s = times.user + times.system
        idle_s = idle_s + LOOK_PERIOD_S if used_s == used_before_s else 0
        if watched_s >= limit_s:
            on_hang(Hang.OVERDUE)
        elif idle_s >= frozen_s:
            on_hang(Hang.FROZEN)
        else:
            timer = loop.call_later(LOOK_PERIOD_S, look, watched_s + LOOK_PERIOD_S, idle_s, used_s)

    timer = loop.call_later(LOOK_PERIOD_S, look, LOOK_PERIOD_S, 0, None)
    try:
        yield
    finally:
        timer.cancel()


def private_bytes(pid: int) -> int:
    """Returns a process's memory less its mapped files, which is what its end would free."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)  # only Linux tells the two apart
