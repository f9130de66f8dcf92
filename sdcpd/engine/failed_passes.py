"""Finds the session whose tokens make passes fail, without blaming those that shared them."""

from collections import Counter

from sdcpd.engine.kv.slots import Claim

FAILURES_TO_SUSPECT = 2
FAILURES_TO_GIVE_UP = 4
# A shortage of memory may pass, so each failure in a row waits this much longer for the next try.
PAUSE_STEP_S = 0.25


class FailedPasses:
    """Counts the failed passes that each claim has been in since it last got logits.

    A suspect gets passes of its own, and no saved KV, until it has logits again. So the innocent
    get through, and the guilty one goes on failing until it is given up.
    """

    def __init__(self) -> None:
        self._counts: Counter[Claim] = Counter()

    def add(self, claim: Claim) -> None:
        if not claim.is_closed:
            self._counts[claim] += 1

    def forget(self, claim: Claim) -> None:
        self._counts.pop(claim, None)

    def is_suspect(self, claim: Claim) -> bool:
        return self._counts[claim] >= FAILURES_TO_SUSPECT

    def is_given_up(self, claim: Claim) -> bool:
        return self._counts[claim] >= FAILURES_TO_GIVE_UP

    def pause_s(self, claim: Claim) -> float:
        return PAUSE_STEP_S * max(0, self._counts[claim] - 1)
