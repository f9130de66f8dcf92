"""The time for which a session waits for saved KV that is only on the disk."""

# One slow read should not cost a long hit, so loading may fall behind computing by this share of
# the whole, and at least by as much as a disk takes to answer when it has other work.
SLACK_SHARE = 0.1
MIN_SLACK_S = 0.2


class Patience:
    """A budget for one restore, to which each block adds the time that computing it takes.

    Only waiting for the store spends it. Computing would have to wait for other sessions' passes,
    or for a busy processor, just as well.
    """

    def __init__(self, whole_gain_s: float) -> None:
        self._left_s = max(MIN_SLACK_S, SLACK_SHARE * whole_gain_s)

    def extend(self, gain_s: float) -> None:
        self._left_s += gain_s

    def spend(self, seconds: float) -> None:
        self._left_s -= seconds

    @property
    def wait_ms(self) -> int:
        """The time that is left. It is never 0, which the store would take for no limit."""
        return max(1, round(1000 * self._left_s))
