import random

from sdcpd.drafter.controller import Controller, Experience, Source
from sdcpd.drafter.lookup import MATCH_LENGTHS, as_text, look_up


def test_lookup_follows_the_latest_of_the_longest_matches():
    randomness = random.Random(0)
    for _ in range(2000):
        tokens = [randomness.choice((1, 2, 70_000)) for _ in range(randomness.randint(1, 60))]
        candidates = [
            (strength, end)
            for strength, length in enumerate(MATCH_LENGTHS)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        match = look_up(as_text(tokens))
        if candidates:
            strength, end = max(candidates)
            assert (match.token, match.strength) == (tokens[end], strength)
        else:
            assert match is None


def test_a_model_that_once_seemed_slow_is_tried_again():
    experience = Experience(step_s=0.005)
    controller = Controller(experience, [50_000, 52_000], m_max=8)
    for _ in range(100):
        experience.learn_step(1.0)
    assert controller.next_source([], 8, None, has_model=True) is None
    for _ in range(200):
        controller.learn_round([], 0, 0.05)
    assert controller.next_source([], 8, None, has_model=True) is Source.MODEL
