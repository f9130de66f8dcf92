import random

import numpy as np

from sdcpd.protocol import ladder, sampling
from sdcpd.protocol.messages import Action, Contract, Sampling
from tests.conformance.actors import contract


def by_sorting(logits, profile):
    ranked = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    ranked = ranked[: profile.top_k or None]
    weights = np.exp(
        (logits[ranked].astype(float) - logits.max()) * 1000 / profile.temperature_milli
    )
    mass = np.cumsum(weights / weights.sum())
    share = profile.top_p_milli / 1000
    count = len(ranked) if share == 1 else 1 + int((mass < share).sum())
    p = np.zeros(len(logits))
    p[ranked[:count]] = weights[:count] / weights[:count].sum()
    return p


def test_the_distribution_is_the_one_that_sorting_everything_gives():
    randomness = np.random.default_rng(0)
    for _ in range(300):
        # Rounded, so that there are ties.
        logits = np.round(3 * randomness.standard_normal(2000), 1).astype(np.float32)
        profile = Sampling(
            temperature_milli=int(randomness.choice([1, 300, 1000, 5000])),
            top_k=int(randomness.choice([0, 1, 40, 1999, 5000])),
            top_p_milli=int(randomness.choice([0, 501, 901, 999, 1000])),
        )
        np.testing.assert_allclose(
            sampling.distribution(logits, profile), by_sorting(logits, profile), atol=1e-12
        )


def test_the_ladder_keeps_its_counters_in_range_whatever_happens():
    randomness = random.Random(0)
    for _ in range(300):
        steps = randomness.choices([1, 2, 3], k=randomness.randint(1, 9))
        m_max = randomness.randint(1, 64)
        terms = Contract(**contract(m_max=m_max, low_rounds=2, fallback=steps, self_load=50))
        state, action = ladder.Ladder(m_cap=m_max), Action.CONTINUE
        while action != Action.FAIL:
            drafted, load = randomness.randint(1, state.m_cap), randomness.randint(0, 100)
            accepted = randomness.choice([0, 0, drafted])
            state, action = ladder.after_round(state, terms, drafted, accepted, load)
            state = ladder.limit_for_load(state, terms, load)
            assert 1 <= state.m_cap <= m_max and state.low_streak < 2
            assert action == Action.CONTINUE or accepted == 0
            assert action != Action.SELF_DECODE or load <= 50
        assert state.next_step == len(steps)
