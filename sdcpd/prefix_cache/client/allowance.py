"""The time that a worker may spend on saving KV while sessions are running."""

import contextlib
from collections.abc import Iterator

from sdcpd.clock import now
from sdcpd.engine.scheduler import Scheduler

# The share of a pass's time that it earns for saving.
DECODING_SHARE = 0.01
PREFILL_SHARE = 0.04
# About what one block takes. Saving waits until it has earned that much.
MIN_BALANCE_S = 0.02
# With more than this saved up, the first moments of an answer would pay for the whole prompt.
MAX_BALANCE_S = 0.1


class SavingAllowance:
    """A token bucket of seconds, which passes fill and saving drains. Idle time is free."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._balance_s = 0.0
        self._credited_s = 0.0

    def permits_saving(self) -> bool:
        """Credits what passes have earned, and returns whether a block may be saved now."""
        scheduler = self._scheduler
        earned_s = DECODING_SHARE * scheduler.decoding_s + PREFILL_SHARE * scheduler.prefill_s
        self._balance_s = min(self._balance_s + earned_s - self._credited_s, MAX_BALANCE_S)
        self._credited_s = earned_s
        return self._balance_s >= MIN_BALANCE_S or scheduler.pool.num_claims == 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Charges the time spent inside. Wait for the pool's lock outside: that delays nobody."""
        started = now()
        try:
            yield
        finally:
            if self._scheduler.pool.num_claims:
                self._balance_s -= now() - started
            else:
                self._balance_s = 0
