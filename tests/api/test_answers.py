"""What an answer does to its session, through a real daemon."""

import json
import re

from tests.support.daemon import BY_LOOKUP, wait_for

LIMIT = 300


def complete(daemon, prompt, **options):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": LIMIT, "speculative": False}
    with daemon.send("/v1/completions", body | options) as response:
        return json.load(response)


def metric(daemon, name):
    with daemon.send("/metrics") as response:
        values = re.findall(rf"^sdcpd_{name}\b\S* (\S+)$", response.read().decode(), re.MULTILINE)
    assert values
    return sum(map(float, values))


def num_tokens_made(daemon, text):
    """Counts reach the metrics late, so this waits for a short drafted answer to show up there."""
    accepted = metric(daemon, "accepted_tokens_total")
    prediction = {"type": "content", "content": text}
    complete(daemon, "a", max_tokens=40, speculative=True, prediction=prediction, **BY_LOOKUP)
    wait_for(lambda: metric(daemon, "accepted_tokens_total") > accepted)
    return metric(daemon, "self_decoded_tokens_total")


def test_a_choice_that_meets_its_stop_string_stops_while_another_goes_on(tiny_daemon):
    short, long = (each["text"] for each in complete(tiny_daemon, ["a", "b"])["choices"])
    stop = next(short[:length] for length in range(1, 30) if short[:length] not in long)
    before = num_tokens_made(tiny_daemon, short)

    reply = complete(tiny_daemon, ["b", "a"], stop=[stop])
    assert [each["text"] for each in reply["choices"]] == [long, ""]
    assert reply["usage"]["completion_tokens"] == LIMIT + len(stop)
    assert LIMIT <= num_tokens_made(tiny_daemon, short) - before < 1.5 * LIMIT


def test_a_stop_string_ends_only_its_own_choice_of_one_prompt(tiny_daemon):
    sampled = {"n": 3, "seed": 1, "temperature": 100, "max_tokens": 40}
    texts = [each["text"] for each in complete(tiny_daemon, "a", **sampled)["choices"]]
    choices = complete(tiny_daemon, "a", stop=[texts[1][5:12]], **sampled)["choices"]
    assert [each["text"] for each in choices] == [texts[0], texts[1][:5], texts[2]]
    assert [each["finish_reason"] for each in choices] == ["length", "stop", "length"]
