"""Decides, token by token, whether a draft should grow and from which source.

This is the rule of section 6.2 applied at the margin: another token is drafted when the output it
is expected to add is worth more than the time it takes, at the rate the session is achieving.
Every cost and every chance of acceptance is measured as the drafter runs.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from sdcpd.drafter.lookup import MATCH_LENGTHS, Match

CONFIDENCE_EDGES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
# This and the other first estimates below count for a few samples, and soon give way.
FIRST_MODEL_CHANCE = 0.7
FIRST_WEIGHT = 8
# For a verifier that reports no costs, an extra row is taken to be cheap.
UNKNOWN_PASS_US = (50_000, 52_500)


class Source(Enum):
    MODEL = "model"
    LOOKUP = "lookup"


class Average:
    """A plain mean at first, then a moving one over about `memory` samples."""

    def __init__(self, value: float, memory: int, weight: int = FIRST_WEIGHT) -> None:
        self.value, self._memory, self._weight = value, memory, weight

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (sample - self.value) / self._weight

    def add_time(self, sample: float) -> None:
        """A prefill or a stall says nothing about the next round, so it counts for little."""
        self.add(min(sample, 2 * self.value))


class Experience:
    """What a drafter has learnt over all its sessions of one kind, greedy or sampled."""

    def __init__(self, step_s: float) -> None:
        self.step_s = Average(step_s, 16, weight=1)
        self.quickest_step_s = step_s
        self.lookup_chances = [Average(length / (length + 3), 100) for length in MATCH_LENGTHS]
        middles = [edge - 0.075 for edge in (*CONFIDENCE_EDGES, 1.025)]
        self._model_chances = {
            (band, agrees): Average(0.5 + middle / 2 if agrees else 0.1 + 0.85 * middle, 200)
            for band, middle in enumerate(middles)
            for agrees in (False, True)
        }

    def learn_step(self, seconds: float) -> None:
        self.step_s.add_time(seconds)
        self.quickest_step_s = min(self.quickest_step_s, seconds)

    def model_chance(self, confidence: float, lookup_agrees: bool) -> Average:
        """For a token to which the model gave probability `confidence`."""
        return self._model_chances[bisect(CONFIDENCE_EDGES, confidence), lookup_agrees]


@dataclass(frozen=True)
class Drafted:
    token: int
    source: Source
    chance: Average


class Controller:
    """One session's estimates. `pass_us` is the verifier's cost for 1, 2, 3... rows."""

    def __init__(self, experience: Experience, pass_us: Sequence[int] | None, m_max: int) -> None:
        self.experience = experience
        costs = [us / 1e6 for us in pass_us or UNKNOWN_PASS_US]
        while len(costs) <= m_max:
            costs.append(costs[-1] + max(0.0, costs[-1] - costs[-2]))
        self._pass_s = costs
        # The measured round trip over the reported cost; it grows with context and load.
        self._slowdown = Average(1.0, 16, weight=1)
        self._model_chance = Average(FIRST_MODEL_CHANCE, 48, weight=16)
        self._round_tokens = Average(1.5, 32)
        self._round_s = Average(costs[0], 32)

    def next_source(
        self, drafted: Sequence[Drafted], limit: int, match: Match | None, has_model: bool
    ) -> Source | None:
        survival = 1.0
        for earlier in drafted:
            survival *= earlier.chance.value
        options: dict[Source, tuple[float, float]] = {}
        lookup_chance = self.experience.lookup_chances[match.strength].value if match else 0.0
        if match:
            options[Source.LOOKUP] = (lookup_chance, 0.0)
        if has_model:
            # Text that lookup predicts well is easy for the model too.
            chance = max(self._model_chance.value, lookup_chance)
            options[Source.MODEL] = (chance, self.experience.step_s.value)

        rate = self._round_tokens.value / self._round_s.value

        def gain(length: int, survival: float, step_s: float) -> float:
            """Of the token that makes the draft `length` long, net of its time."""
            row_s = self._slowdown.value * (self._pass_s[length] - self._pass_s[length - 1])
            return survival - rate * (step_s + row_s)

        def best_sequel(length: int, survival: float, chance: float, step_s: float) -> float:
            best = total = 0.0
            for longer in range(length + 1, min(limit, length + 4) + 1):
                survival *= chance
                total += gain(longer, survival, step_s)
                best = max(best, total)
            return best

        length = len(drafted) + 1
        worth = {
            source: gain(length, survival * chance, step_s)
            + max(best_sequel(length, survival * chance, *sequel) for sequel in options.values())
            for source, (chance, step_s) in options.items()
            if length <= limit
        }
        best = max(worth, key=worth.__getitem__, default=None)
        return best if best and worth[best] > 0 else None

    def learn_round(self, drafted: Sequence[Drafted], accepted: int, round_trip_s: float) -> None:
        """Also for a round without a draft."""
        pass_s = self._pass_s[len(drafted)]
        self._slowdown.add_time(round_trip_s / pass_s)
        num_steps = sum(token.source is Source.MODEL for token in drafted)
        self._round_s.add(self._slowdown.value * pass_s + num_steps * self.experience.step_s.value)
        self._round_tokens.add(accepted + 1)
        # Tokens after the first rejected one were never judged.
        for position, token in enumerate(drafted[: accepted + 1]):
            if token.source is Source.MODEL:
                token.chance.add(position < accepted)
                self._model_chance.add(position < accepted)
        if num_steps == 0:
            # An unused model gives no evidence, so doubt about it fades until it is tried again.
            self._model_chance.value += (FIRST_MODEL_CHANCE - self._model_chance.value) / 200
            step_s = self.experience.step_s
            step_s.value += (self.experience.quickest_step_s - step_s.value) / 20

    def learn_lookup(self, match: Match | None, committed_token: int) -> None:
        """Every committed token shows whether lookup would have been right, used or not."""
        if match:
            self.experience.lookup_chances[match.strength].add(match.token == committed_token)
