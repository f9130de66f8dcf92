"""Keeps the calls in all forked children, together, within the memory that the models leave."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator

from sdcpd.processes.forking.handles import ForkedChild

# Calls may always take this much. Indexing the largest vocabularies for grammars needs most of it.
MIN_ALLOWANCE_BYTES = 128 << 20
# Ending a call that has taken less than this would free nothing worth having.
SMALL_CALL_BYTES = 8 << 20
# Nearly every call is over before the first look. One that is not can take some 20 MB meanwhile.
LOOK_PERIOD_S = 0.01


class CallMemory:
    """Watches what the running calls really hold, since nothing tells that in advance.

    When they hold too much together, the largest are ended and made again in turn. When one
    holds too much alone, it is ended for good.
    """

    def __init__(self, uncharged_bytes: Callable[[], float] = lambda: math.inf) -> None:
        """`uncharged_bytes` measures what is left to take now, and is negative when in debt."""
        # A call that was crowded out holds this as it runs again, and is then not crowded out.
        self.turn = asyncio.Lock()
        self._uncharged_bytes = uncharged_bytes
        self._running: dict[ForkedChild, bool] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def counting(self, child: ForkedChild, has_turn: bool) -> Iterator[None]:
        self._running[child] = has_turn
        if self._timer is None:
            self._look_later()
        try:
            yield
        finally:
            del self._running[child]
            if self._timer and not self._running:
                self._timer.cancel()
                self._timer = None

    def held_bytes(self) -> int:
        """Measures what the running calls hold, all of which they will soon give back."""
        return sum(child.grown_bytes() for child in self._running)

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(LOOK_PERIOD_S, self._look)

    def _look(self) -> None:
        self._look_later()
        held = {child: child.grown_bytes() for child in self._running}
        total = sum(held.values())
        if total <= MIN_ALLOWANCE_BYTES:
            return
        allowance = max(MIN_ALLOWANCE_BYTES, total + self._uncharged_bytes())
        # The memory of those that have been ended is on its way back.
        going_on = [child for child in held if child.shortage is None]
        excess = sum(held[child] for child in going_on) - allowance
        for child in sorted(going_on, key=held.__getitem__, reverse=True):
            is_too_large = held[child] > allowance
            is_worth_ending = held[child] > SMALL_CALL_BYTES and not self._running[child]
            if is_too_large or (excess > 0 and is_worth_ending):
                child.end_for_memory(int(allowance), is_too_large)
                excess -= held[child]
