"""Requests that other servers have got wrong. tests/data/requests.jsonl names each one's source."""

import json
from pathlib import Path

import pytest

from tests.support.daemon import Daemon

LINES = (Path(__file__).parents[1] / "data" / "requests.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}
PLAINLY = {"speculative": False, "cache_prompt": False}


def send(daemon, name, status=200, **changes):
    """The reply's JSON, or a stream's events."""
    response = daemon.send(CASES[name]["path"], CASES[name]["body"] | changes)
    text = response.read().decode()
    assert response.status == status, text
    if response.headers["Content-Type"] != "text/event-stream":
        return json.loads(text)
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def content(reply):
    choice = reply["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def outcome(reply):
    return content(reply), reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]


def choices(events):
    assert events[-1] == "[DONE]"
    return [event["choices"][0] for event in events[:-1]]


def test_every_case_has_a_test():
    source = Path(__file__).read_text()
    assert [name for name in CASES if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("no-extra-bos", 18),
        ("special-tokens-in-user-text", 55),
        ("content-parts", 39),
        ("developer-role", 18),
        ("null-fields", 31),
        ("max-tokens-above-context", 31),
        ("tool-choice-none", 35),
        ("draft-past-one-batch", 640),
    ],
)
def test_the_prompt_has_the_right_tokens(daemon, name, count):
    reply = send(daemon, name)
    assert reply["usage"]["prompt_tokens"] == count
    assert content(reply) and "tool_calls" not in json.dumps(reply)


@pytest.mark.parametrize(
    ("name", "param", "words"),
    [
        ("context-overflow", "messages", "This model's maximum context length is 8192 tokens"),
        ("context-overflow-no-limit", "prompt", "8300 tokens > 8192 maximum"),
        ("bad-token-id", "prompt", "0 to 49151"),
        ("echo-logprobs", "echo", "`echo` with `logprobs`"),
        ("suffix-without-fim-tokens", "suffix", "no fill-in-the-middle tokens"),
    ],
)
def test_a_request_is_refused_by_name(daemon, name, param, words):
    error = send(daemon, name, status=400)["error"]
    assert error["param"] == param and words in error["message"]
    assert (error["code"] == "context_length_exceeded") == name.startswith("context")


def test_characters_and_stop_strings_span_tokens(daemon):
    text = "".join(choice["text"] for choice in choices(send(daemon, "utf8-split-stream")))
    assert "🦊猫🦊猫" in text and "\ufffd" not in text[:-1]
    assert outcome(send(daemon, "invalid-utf8-output")) == ("\ufffd" * 4, 4, "length")
    assert content(send(daemon, "lone-surrogate-input"))
    stopped = choices(send(daemon, "stop-across-tokens"))
    assert ("".join(c["text"] for c in stopped), stopped[-1]["finish_reason"]) == (" la", "stop")


def test_limits_apply_token_by_token_inside_a_round(daemon):
    stopped = outcome(send(daemon, "stop-inside-accepted-run"))
    assert (
        stopped
        == outcome(send(daemon, "stop-inside-accepted-run", **PLAINLY))
        == (" blue cyan", 3, "stop")
    )
    text, count, reason = outcome(send(daemon, "eos-inside-accepted-run"))
    assert reason == "stop" and count < 20 and "<|" not in text
    assert outcome(send(daemon, "max-completion-tokens"))[1:] == (3, "length")


def test_a_streams_shape(daemon):
    *chunks, usage, done = send(daemon, "stream-shape-with-usage")
    assert (usage["choices"], usage["usage"]["prompt_tokens"], done) == ([], 31, "[DONE]")
    assert len({chunk["id"] for chunk in (*chunks, usage)}) == 1
    for each in (choices([*chunks, done]), choices(send(daemon, "stream-shape-without-usage"))):
        others = [False] * (len(each) - 1)
        assert ["role" in choice["delta"] for choice in each] == [True, *others]
        assert [bool(choice["finish_reason"]) for choice in each] == [*others, True]


def test_tools_and_their_history_reach_the_model(daemon):
    assert send(daemon, "tools-not-dropped")["usage"]["prompt_tokens"] > 80
    assert send(daemon, "null-content-tool-history")["usage"]["prompt_tokens"] > 80
    streamed = choices(send(daemon, "tool-call-deltas"))
    first, *later = [call for choice in streamed for call in choice["delta"].get("tool_calls", [])]
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "set_lamp")
    assert first["id"] and all(call.keys() == {"index", "function"} for call in later)
    assert all(call["index"] == 0 and call["function"].keys() == {"arguments"} for call in later)
    arguments = "".join(call["function"]["arguments"] for call in (first, *later))
    assert json.loads(arguments)["state"] in ("on", "off")
    assert streamed[-1]["finish_reason"] == "tool_calls"


def test_what_agents_send(daemon):
    events = send(daemon, "messages-route-agent-shape")
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    assert events[-2]["usage"]["output_tokens"] > 0
    events = send(daemon, "responses-route-agent-shape")
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert (kinds[0], kinds[-2], kinds[-1]) == ("created", "output_item.done", "completed")
    assert kinds.index("output_item.added") < kinds.index("output_text.delta")
    text = "".join(event.get("delta", "") for event in events)
    assert events[-2]["item"]["content"][0]["text"] == text
    assert events[-1]["response"]["id"] and events[-1]["response"]["usage"]["output_tokens"]


@pytest.mark.parametrize(
    "name",
    [
        "greedy-same-with-speculation",
        "speculation-not-slower",
        "logprobs-with-speculation",
        "seed-repeatable",
    ],
)
def test_speculation_and_the_cache_change_nothing(daemon, name):
    """Speed is for the benchmark to show; see docs/performance.md."""
    plain, first, again = send(daemon, name, **PLAINLY), send(daemon, name), send(daemon, name)
    assert plain["choices"] == first["choices"] == again["choices"]
    assert again["timings"]["draft_n_accepted"] > 0 == plain["timings"]["draft_n"]
    if "logprobs" in name:
        entries = again["choices"][0]["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == content(again)
        for entry in entries:
            best, second = entry["top_logprobs"]
            assert 0 > entry["logprob"] == best["logprob"] >= second["logprob"]


def test_a_short_request_does_not_evict_a_long_conversation(daemon):
    send(daemon, "prefix-cache-reported")
    daemon.say("Give this chat a title.", max_tokens=4)
    usage = send(daemon, "prefix-cache-reported")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 0.9 * usage["prompt_tokens"]


def test_a_draft_at_the_end_of_the_context_stops_there(tmp_path, model_135m):
    """The prompt is cut to the same distance from the end of a shorter context, for speed."""
    prompt = CASES["draft-at-context-end"]["body"]["prompt"][: 512 - 8]
    with Daemon(tmp_path, model_135m, model_135m, context=512) as daemon:
        for _ in range(2):
            reply = send(daemon, "draft-at-context-end", prompt=prompt)
            assert (reply["usage"]["total_tokens"], outcome(reply)[2]) == (512, "length")
