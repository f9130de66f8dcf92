"""Works a figure out from paired measurements, with the interval that their scatter leaves it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, pstdev
from typing import TypeVar

Step = TypeVar("Step")

NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)
# The same quantile of Student's t, by degrees of freedom, where its series is too rough.
T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. Either is None if the measurements are too few to give it."""

    value: float | None
    interval: tuple[float, float] | None
    pairs: int

    def shown(self, unit: str = "") -> str:
        if self.value is None:
            return "-"
        within = "{:.2f} to {:.2f}".format(*self.interval) if self.interval else "no interval"
        return f"{self.value:.2f}{unit} ({within})"


def estimate(steps: Sequence[Step], figure: Callable[[Sequence[Step]], float | None]) -> Estimate:
    """Computes a positive figure from all steps, and its interval by leaving each out in turn.

    A step holds measurements that were taken together, so what slowed them all alike cancels. This
    is the jackknife with Student's t, on logarithms. A bootstrap's interval would be far too narrow
    with few steps, since it can never reach beyond the most extreme of them.
    """
    value, count = figure(steps), len(steps)
    if value is None or count < 2:
        return Estimate(value, None, count)
    partial = [figure([*steps[:index], *steps[index + 1 :]]) for index in range(count)]
    logarithms = [math.log(each) for each in partial if each is not None and each > 0]
    if len(logarithms) < count or value <= 0:
        return Estimate(value, None, count)
    standard_error = pstdev(logarithms) * math.sqrt(count - 1)
    factor = math.exp(_t_quantile(count - 1) * standard_error)
    return Estimate(value, (value / factor, value * factor), count)


def ratio_of_sums(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Estimates the sum of the pairs' first members over the sum of their second."""
    return estimate(pairs, lambda some: divide(sum(a for a, _ in some), sum(b for _, b in some)))


def divide(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _t_quantile(degrees: int) -> float:
    z = NORMAL_QUANTILE
    series = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    return T_QUANTILES.get(degrees, series)
