import random

from sdcpd.prompting.marks import StopFilter


def test_text_is_cut_at_the_first_stop_string_however_it_arrives():
    randomness = random.Random(0)

    def some_text(longest):
        return "".join(randomness.choices("ab猫🦊", k=randomness.randint(1, longest)))

    for _ in range(3000):
        text, stop = some_text(30), some_text(4)
        unsent, stops, sent = text, StopFilter([stop, "never"]), ""
        while unsent:
            length = randomness.randint(1, 4)
            sent += stops.feed(unsent[:length])
            unsent = unsent[length:]
        sent += stops.flush()
        assert (sent, stops.matched) == (text.partition(stop)[0], stop if stop in text else None)
