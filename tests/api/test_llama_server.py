"""The routes of llama-server that editors' plug-ins use."""

import json
import random
import re
import string

import pytest

from sdcpd.api.dialects.llama_server.completion import LineLimits
from tests.support.daemon import Daemon
from tests.support.tiny_gguf import write_gguf

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GREEDY = {"temperature": 0, "n_predict": 12}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("infill")
    model = write_gguf(folder / "coder.gguf", controls=MARKS, alphabet=string.ascii_uppercase)
    with Daemon(folder, model, "none") as running:
        yield running


def post(daemon, path, **body):
    with daemon.send(path, GREEDY | body) as response:
        assert response.status == 200, response.read()
        return json.load(response)


def test_completion_whole_and_streamed(daemon):
    expected = post(daemon, "/v1/completions", prompt="Hi")["choices"][0]["text"]
    whole = post(daemon, "/completion", prompt="Hi", return_tokens=True)
    assert (whole["content"], whole["stop_type"], len(whole["tokens"])) == (expected, "limit", 12)
    with daemon.send("/completion", GREEDY | {"prompt": "Hi", "stream": True}) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]
    assert "".join(event["content"] for event in events) == expected
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    stopped = post(daemon, "/completion", prompt="Hi", stop=[expected[4:6]])
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", expected[4:6])


def test_infill_puts_other_files_first_and_the_line_so_far_after_the_prefix(daemon):
    request = {"input_prefix": "a", "prompt": "b", "input_suffix": "c"}
    request["input_extra"] = [{"filename": "d.py", "text": "e"}]
    prompt = "{3}project\n{4}d.py\ne{4}current\n{0}ab{1}c{2}".format(*MARKS)
    fields = {"response_fields": ["content", "tokens_evaluated", "timings/predicted_n"]}
    reply = post(daemon, "/infill", **request, **fields)
    assert reply == post(daemon, "/completion", prompt=prompt, **fields)
    assert list(reply) == fields["response_fields"] and reply["timings/predicted_n"] == 12
    assert post(daemon, "/infill", **request, n_predict=0)["content"] == ""


def test_a_suggestion_ends_where_its_block_does(daemon):
    text = "if a:\n    b\n    c\n  d\n" + "E" * 200
    reply = post(daemon, "/completion", prompt="Hi", guided_choice=[text], n_indent=4, n_predict=-1)
    assert (reply["content"], reply["stop_type"]) == ("if a:\n    b\n    c\n  ", "limit")


def test_line_limits_do_not_depend_on_how_the_text_arrives():
    dice = random.Random(0)
    for _ in range(500):
        text = "".join(dice.choices("a \t\n", [2, 4, 1, 2], k=12))
        limits, allowed, rest = LineLimits(2, 0), "", text
        while rest and not limits.is_reached:
            size = dice.randint(1, 4)
            allowed += limits.allowed_of(rest[:size], 0)
            rest = rest[size:]
        outdent = re.search(r"\n[ \t]?(?=[a\n])", text)
        assert allowed == (text[: outdent.end()] if outdent else text)
    late = LineLimits(0, 1)
    assert late.allowed_of("a\nb", 0.5) + late.allowed_of("c\nd", 2) == "a\nbc\n"


def test_props(daemon):
    props = json.load(daemon.send("/props"))
    assert props["default_generation_settings"]["n_ctx"] == daemon.status()["context"]
    assert props["model_alias"] == "coder" and "{%" in props["chat_template"]
