"""A chat with images keeps every promise that one without has, and each image is encoded once."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commit_logs import NextLog, num_accepted_from_model
from tests.support.daemon import BY_MODEL, Daemon, sdcpd, wait_for
from tests.support.held_stream import HeldStream, freeze, processes
from tests.support.seeing_models import image_part, picture, write_seeing_model

# With few letters and a high temperature, the noise that both share decides most tokens. So even a
# random drafter is often right. The logprobs still show the least change in the model's input.
SAMPLING = {"temperature": 2, "seed": 0, "logprobs": True}
PLAIN = {"speculative": False, "cache_prompt": False}
# As a grid this has 360 rows, which is more than a pass or a block of saved KV holds.
LARGE = (384, 240)


def asking(question, *pictures, system="Be brief."):
    content = [*map(image_part, pictures), {"type": "text", "text": question}]
    return [{"role": "system", "content": system}, {"role": "user", "content": content}]


def ask(daemon, messages, extra=None):
    """Returns each token with its logprob, and how many tokens of the prompt were cached."""
    reply = daemon.chat(messages, max_tokens=24, extra=extra, **SAMPLING)
    tokens = [(each.token, each.logprob) for each in reply.choices[0].logprobs.content]
    return tokens, reply.usage.prompt_tokens_details.cached_tokens


def num_encoded(daemon):
    return daemon.instances("image encoder")[0]["encoded_tiles"]


@pytest.fixture(scope="module", params=["idefics3", "qwen35 mtp", "gemma4"])
def daemon(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    model, _ = write_seeing_model(folder / "model", request.param, alphabet="abcd")
    drafts = () if "mtp" in request.param else (model,)
    with Daemon(folder, model, *drafts, context=2048, api_keys="one,two") as running:
        running.wait_until_whole()
        yield running


def test_the_answer_is_the_same_drafted_cached_or_under_load(daemon):
    chats = [
        asking("What is this?", picture(*LARGE, seed=1)),
        asking("What is this?", picture(*LARGE, seed=2)),
        asking("And these?", picture(seed=3), picture(*LARGE, seed=1), picture(seed=3)),
    ]
    expected = [ask(daemon, chat, PLAIN)[0] for chat in chats]
    assert expected[0] != expected[1]
    log = NextLog(daemon)
    assert ask(daemon, chats[0], BY_MODEL)[0] == expected[0]
    assert num_accepted_from_model(log.records()) > 2
    with ThreadPoolExecutor(6) as clients:
        answers = clients.map(lambda chat: ask(daemon, chat, BY_MODEL)[0], 2 * chats)
        assert list(answers) == 2 * expected


def test_an_image_is_encoded_once_for_each_scope(daemon):
    image, before = picture(*LARGE, seed=4), num_encoded(daemon)
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda word: ask(daemon, asking(word, image)), ("What?", "Who?")))
    num_tiles = num_encoded(daemon) - before
    assert ask(daemon, asking("Why?", image))[1] > 80
    ask(daemon, asking("What?", image, system="Be long."))
    assert num_encoded(daemon) == before + num_tiles
    body = {"messages": asking("Why?", image), "max_tokens": 1}
    with daemon.send("/v1/chat/completions", body, {"Authorization": "Bearer two"}) as reply:
        assert json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert num_encoded(daemon) == before + 2 * num_tiles > before


def test_tokens_are_counted_with_the_image_which_is_not_encoded(daemon):
    part, before = image_part(picture(seed=5)), num_encoded(daemon)
    source = {"type": "base64", "data": part["image_url"]["url"].partition(",")[2]}
    body = {"messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]}
    with daemon.send("/v1/messages/count_tokens", body) as reply:
        counted = json.load(reply)["input_tokens"]
    assert num_encoded(daemon) == before
    used = daemon.chat([{"role": "user", "content": [part]}], max_tokens=1).usage
    assert counted == used.prompt_tokens


def test_a_stream_outlives_its_verifier(daemon):
    chat = asking("Tell me all.", picture(*LARGE, seed=6))
    options = {"max_tokens": 200, "temperature": 2, "seed": 0}
    expected = daemon.say(chat, extra=PLAIN, **options)
    stream = HeldStream(daemon, chat, expected, extra={"cache_prompt": False}, **options)
    before = num_encoded(daemon)
    stream.verifier.send_signal(signal.SIGKILL)
    stream.assert_ends_unchanged()
    assert num_encoded(daemon) == before


def test_text_goes_on_while_an_image_waits_and_the_image_outlives_its_encoder(daemon):
    chat = asking("What is this?", picture(*LARGE, seed=7))
    expected = ask(daemon, chat, PLAIN)[0]
    (encoder,) = processes(daemon, "image encoder")
    freeze(encoder)
    with ThreadPoolExecutor(1) as client:
        answering = client.submit(ask, daemon, chat)
        assert daemon.say("Hello", max_tokens=5)
        assert not answering.done()
        encoder.kill()
        assert answering.result()[0] == expected


def test_rows_and_kv_outlast_a_restart_but_not_a_clearing(tmp_path):
    model, _ = write_seeing_model(tmp_path / "model", "qwen3vl", alphabet="abcd")
    image = picture(*LARGE)
    chat, edited = asking("What?", image), asking("What?", image, system="Be long.")
    with Daemon(tmp_path, model, context=2048) as daemon:
        expected = [ask(daemon, each, PLAIN)[0] for each in (chat, edited)]
        assert ask(daemon, chat)[0] == expected[0]
    with Daemon(tmp_path, model, context=2048) as daemon:
        assert [ask(daemon, each)[0] for each in (chat, edited)] == expected
        assert num_encoded(daemon) == 0
        sdcpd("cache", "clear", port=daemon.port, state_dir=daemon.state)
        assert ask(daemon, chat) == (expected[0], 0)
        wait_for(lambda: num_encoded(daemon) == 1)
