"""The real daemon, through the official client."""

import functools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import BY_LOOKUP, BY_MODEL, user_says, wait_for
from tests.support.texts import AWKWARD, STORY

QUESTION = "Explain how a kettle works."
PLAINLY = {"speculative": False}


def test_a_chat_is_answered_with_usage_and_timings(daemon):
    reply = daemon.chat("What is the capital of France?", max_tokens=30)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.model == daemon.client.models.list().data[0].id == "SmolLM2-360M-Instruct-Q4_0"
    usage, timings = reply.usage, reply.timings
    assert timings["prompt_n"] + timings["cache_n"] == usage.prompt_tokens
    assert timings["predicted_n"] == usage.completion_tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert min(timings["prompt_ms"], timings["predicted_ms"], timings["predicted_per_second"]) > 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 0}], ids=["greedy", "seed"])
def test_drafts_are_accepted_and_rejected_and_the_text_is_the_same_without(daemon, sampling):
    prompt = f"Copy this text, but call the woman Ida:\n\n{STORY[:200]}"
    options = {"max_tokens": 60, **sampling}
    plain = daemon.chat(prompt, extra=PLAINLY | {"cache_prompt": False}, **options)
    drafted = daemon.chat(prompt, extra=BY_MODEL, **options)
    assert 0 < drafted.timings["draft_n_accepted"] < drafted.timings["draft_n"]
    assert plain.timings["draft_n"] == plain.timings["cache_n"] == 0
    assert drafted.choices[0].message.content == plain.choices[0].message.content


def test_unseeded_sampling_is_speculated_and_varies(daemon):
    prompt = "one two three four five " * 6
    replies = [
        daemon.client.completions.create(
            model="any", prompt=text, temperature=t, max_tokens=24, extra_body=BY_MODEL
        )
        for text, t in ((prompt, 0.5), ("Once", 1.5), ("Once", 1.5))
    ]
    assert replies[0].timings["draft_n_accepted"] > 0
    assert replies[1].choices[0].text != replies[2].choices[0].text


@pytest.mark.parametrize("narrowing", [{"extra": {"top_k": 1}}, {"top_p": 0.001}])
def test_top_k_and_top_p_narrow_the_choice(tiny_daemon, narrowing):
    hot = tiny_daemon.say(QUESTION, max_tokens=16, temperature=1.5, **narrowing)
    assert hot == tiny_daemon.say(QUESTION, max_tokens=16)


def test_a_stream_gives_the_same_text_in_pieces(tiny_daemon):
    whole = tiny_daemon.say(QUESTION, max_tokens=100)
    chunks = list(tiny_daemon.chat(QUESTION, max_tokens=100, stream=True))
    assert len(chunks) > 3
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert chunks[-1].choices[0].finish_reason == "length"
    assert chunks[-1].timings["predicted_n"] == 100

    request = {"model": "any", "prompt": "def add(a, b):", "temperature": 0, "max_tokens": 12}
    pieces = tiny_daemon.client.completions.create(**request, stream=True)
    text = tiny_daemon.client.completions.create(**request).choices[0].text
    assert "".join(piece.choices[0].text for piece in pieces) == text != ""


def test_a_stop_string_ends_the_text_and_is_left_out(daemon):
    whole = daemon.say(QUESTION, max_tokens=24)
    stop = whole[20:31]
    choice = daemon.chat(QUESTION, max_tokens=24, stop=["never this", stop]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_sessions_share_passes_and_each_gets_the_text_it_would_get_alone(daemon):
    prompts = [f"Write a story about a {animal}." for animal in ("fox", "cat", "bee", "whale")]
    alone = [daemon.say(prompt, max_tokens=16) for prompt in prompts]
    before = daemon.instances("verifier")[0]["shared_passes"]
    with ThreadPoolExecutor(4) as pool:
        # Drafted from the earlier answers, these would be over in a pass or two.
        say = functools.partial(daemon.say, max_tokens=16, extra={"cache_prompt": False})
        assert list(pool.map(say, prompts)) == alone
    wait_for(lambda: daemon.instances("verifier")[0]["shared_passes"] > before + 5)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "prompt", ["1 2 3 4 5 6 7 8 " * 4, "7" * 7000], ids=["decoding", "prefill"]
)
def test_a_client_that_disconnects_frees_its_session(daemon, stream, prompt):
    body = json.dumps({"prompt": prompt, "temperature": 0, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    wait_for(lambda: daemon.instances("verifier")[0]["load"] == 0)
    with socket.create_connection(("127.0.0.1", daemon.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: daemon.instances("verifier")[0]["load"] > 0)
    wait_for(lambda: not any(each.get("load") for each in daemon.status()["instances"]), 20)
    assert daemon.status()["sessions"]["active"] == 0


def test_the_sampling_of_a_running_request_can_be_changed(daemon):
    prompt = "Count from 1 to 200."
    stream = daemon.chat(prompt, temperature=0.01, seed=1, max_tokens=80, stream=True)
    first = next(stream)
    path = f"/v1/generations/{first.id}/sampling"
    assert json.load(daemon.send(path, {"temperature": 50, "top_k": 1000}))["temperature"] == 50
    text = "".join(chunk.choices[0].delta.content or "" for chunk in (first, *stream))
    cold = daemon.say(prompt, temperature=0.01, seed=1, max_tokens=80)
    assert text[0] == cold[0] and text != cold
    wait_for(lambda: daemon.send(path, {"temperature": 1}).status == 404)

    with daemon.chat(prompt, max_tokens=80, stream=True, extra=PLAINLY) as greedy:
        refusal = daemon.send(f"/v1/generations/{next(greedy).id}/sampling", {"temperature": 1})
    assert refusal.status == 409


def test_awkward_text_is_answered(daemon):
    for text in AWKWARD:
        assert daemon.chat(text, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("filler", [" ", "a", "7", "猫", "\n", "<|im_end|>"])
def test_a_huge_prompt_of_one_kind_is_refused_and_harms_nothing(daemon, filler):
    with pytest.raises(openai.BadRequestError) as raised:
        daemon.chat(filler * 600_000)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"{", None),
        (b"[" * 100_000, None),
        (b'{"messages": "\xff"}', None),
        ([], None),
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pirate", "content": "Hi"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        *(
            ({"messages": user_says("Hi"), name: value}, name)
            for name, value in [
                ("temperature", -1),
                ("temperature", float("nan")),
                ("temperature", "hot"),
                ("top_p", 2),
                ("max_tokens", 0),
                ("stop", ["x"] * 100),
                ("mirostat", 2),
                ("audio", {"voice": "any"}),
            ]
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_a_400_that_names_the_field(tiny_daemon, body, param):
    response = tiny_daemon.send("/v1/chat/completions", body)
    assert (response.status, json.load(response)["error"]["param"]) == (400, param)


def test_other_mistakes_get_errors_in_the_same_shape(tiny_daemon):
    for status, path, body in [
        (404, "/v2/anything", None),
        (405, "/v1/completions", None),
        (413, "/v1/completions", b" " * (8 << 20) + b"{}"),
    ]:
        response = tiny_daemon.send(path, body)
        assert response.status == status and json.load(response)["error"]["message"]


def test_metrics_follow_the_work(tiny_daemon):
    def scrape():
        families = text_string_to_metric_families(tiny_daemon.send("/metrics").read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    before = scrape()
    text = tiny_daemon.say(QUESTION, max_tokens=40, extra=PLAINLY)
    tiny_daemon.say(
        QUESTION, max_tokens=40, prediction={"type": "content", "content": text}, extra=BY_LOOKUP
    )
    for name in ("accepted_tokens_total", "self_decoded_tokens_total", "draft_length_count"):
        wait_for(lambda name=f"sdcpd_{name}": scrape()[name] > before[name])
    after = scrape()
    assert all(name.startswith("sdcpd_") for name in after)
    assert after["sdcpd_first_token_seconds_count"] == before["sdcpd_first_token_seconds_count"] + 2
    assert after["sdcpd_mean_accepted_length"] > 0
    assert {"sdcpd_escalations_total", "sdcpd_stale_bases_total"} <= after.keys()
