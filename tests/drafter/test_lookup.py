import random

from sdcpd.drafter import lookup
from sdcpd.drafter.lookup import MATCH_LENGTHS, EarlierOutputs, Lookup, as_passage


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
        first, second = sorted(randomness.choices(range(len(tokens) + 1), k=2))
        text = Lookup(tokens[:first])
        text.after(tuple(tokens[second:]))  # remembered, but no longer true after the next line
        text.extend(tokens[first:second])
        match = text.after(tuple(tokens[second:]))
        if candidates:
            strength, end = max(candidates)
            assert (match.token, match.strength) == (tokens[end], strength)
        else:
            assert match is None


def test_a_passage_is_followed_to_its_end_and_no_further():
    passage = as_passage([1, 2], [3, 4])
    assert Lookup([1, 2], passage).after() == lookup.Match(3, 1, lookup.Place.ELSEWHERE)
    assert Lookup([1, 2, 3, 4], passage).after() is None


def test_a_match_says_whether_the_draft_model_sees_the_token_that_it_copies():
    places = []
    for skipped in (range(0), range(1, 2), range(2, 3)):
        text = Lookup([1, 2, 3, 4, 2], as_passage([8], [9]))
        text.skipped = skipped
        places.append(text.after().place)
    assert places == [lookup.Place.SHOWN, lookup.Place.SHOWN, lookup.Place.SKIPPED]


def test_earlier_outputs_are_bounded():
    earlier = EarlierOutputs()
    for number in range(lookup.MAX_SCOPES + 1):
        for _ in range(3):
            earlier.add(bytes([number]), "x" * 20_000)
    assert (earlier.of(b"\0"), len(earlier.of(b"\1"))) == ("", lookup.MAX_REMEMBERED_TOKENS)
