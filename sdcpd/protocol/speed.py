"""What a round costs, and the rate that section 6.2 expects of a drafter."""

from collections.abc import Sequence

# For a verifier that reports no costs, an extra row is taken to be cheap.
UNKNOWN_PASS_US = (50_000, 52_500)
# Longer drafts from a model hardly change the best rate.
LONGEST_DRAFT_WEIGHED = 8


class PassCosts:
    """The cost of a pass of any size, from a verifier's microseconds for 1, 2, 3... rows."""

    def __init__(self, pass_us: Sequence[int] | None) -> None:
        self._seconds = costs = [us / 1e6 for us in pass_us or UNKNOWN_PASS_US]
        self._further_row_s = max(0.0, costs[-1] - costs[-2])

    def seconds(self, num_rows: int) -> float:
        known = min(num_rows, len(self._seconds))
        return self._seconds[known - 1] + (num_rows - known) * self._further_row_s


def speed_up(acceptance: float, step_s: float, pass_us: Sequence[int] | None) -> float:
    """Estimates what a draft model gains over decoding alone, on a verifier with these costs."""
    costs = PassCosts(pass_us)
    round_s = [costs.seconds(length + 1) for length in range(LONGEST_DRAFT_WEIGHED + 1)]
    return best_rate(acceptance, step_s, round_s) * round_s[0]


def best_rate(acceptance: float, step_s: float, round_s: Sequence[float]) -> float:
    """Estimates the best tokens a second, from the times for verifying 0, 1, 2... tokens."""
    best = tokens = 0.0
    for length, verifying_s in enumerate(round_s):
        tokens += acceptance**length
        best = max(best, tokens / (length * step_s + verifying_s))
    return best
