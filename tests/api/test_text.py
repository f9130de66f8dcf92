import random

from sdcpd.api.text import TextStream


def test_text_is_cut_at_the_first_stop_string_however_the_bytes_arrive():
    randomness = random.Random(0)

    def some_text(longest):
        return "".join(randomness.choices("ab猫🦊", k=randomness.randint(1, longest)))

    for _ in range(3000):
        text, stop = some_text(30), some_text(4)
        data, stream, sent = text.encode(), TextStream([stop, "never"]), ""
        while data:
            length = randomness.randint(1, 7)
            sent += stream.feed(data[:length])
            data = data[length:]
        sent += stream.feed(b"", is_last=True)
        assert (sent, stream.has_stopped) == (text.partition(stop)[0], stop in text)
