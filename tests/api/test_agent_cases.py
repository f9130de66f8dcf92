"""Requests of the kinds that agents send. tests/data/agents.jsonl says what each should get.

The models have random weights, but SmolLM2's and SmolLM3's real vocabularies and templates.
"""

import json
import re
import shutil

import jsonschema
import pytest

from tests.support.cases import Cases
from tests.support.daemon import Daemon, user_says
from tests.support.hub_files import original_files
from tests.support.tiny_checkpoint import tokenizer_definition, write_checkpoint

CASES = Cases("agents.jsonl")
checks, send = CASES.checks, CASES.send
REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096}
ROUTES = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"}


def serve_with_vocabulary_of(repository, folder, *template_files):
    original = original_files(repository, *template_files)
    config = json.loads((original / "config.json").read_text())
    ends = {name: config[name] for name in ("bos_token_id", "eos_token_id")}
    padding = config["vocab_size"] - len(tokenizer_definition()["model"]["vocab"])
    checkpoint = write_checkpoint(folder / "narrow", padding=padding, **NARROW, **ends)
    for file in (*original.glob("tokenizer*.json"), *original.glob("*.jinja")):
        shutil.copyfile(file, checkpoint / file.name)
    return Daemon(folder, f"{checkpoint}:Q8_0", models_dir=folder / "store")


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    with serve_with_vocabulary_of(REPOSITORIES["smollm2"], tmp_path_factory.mktemp("2")) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def smollm3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("3")
    with serve_with_vocabulary_of(REPOSITORIES["smollm3"], folder, "chat_template.jinja") as daemon:
        yield daemon


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES.names)
def test_case(request, name):
    CASES.check(request.getfixturevalue(CASES[name]["model"]), name)


def post(daemon, path, **body):
    with daemon.send(path, body) as response:
        reply = json.load(response)
    assert response.status == 200, reply
    return reply


def prompt_size(reply):
    usage = reply["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + cached(reply)


def cached(reply):
    return reply["usage"].get("cache_read_input_tokens", 0)


def message(reply):
    return reply["choices"][0]["message"]


def prompt_of(daemon, name):
    return post(daemon, "/apply-template", **CASES[name]["body"])["prompt"]


def token(daemon, text):
    (only,) = post(daemon, "/tokenize", content=text)["tokens"]
    return str(only)


def eager_to_think(daemon):
    """Fields under which the random model opens a thought at once, if it may, and only once."""
    bias = {token(daemon, "<think>"): 50}
    return {"logit_bias": bias, "repeat_penalty": 100, "repeat_last_n": 48}


@checks("custom-tool-shown", "namespace-tools-shown", "additional-tools-item")
def the_tool_reaches_the_model(daemon, name):
    size = prompt_size(send(daemon, name))
    body = json.loads(re.sub(r"\d{200}", "1", json.dumps(CASES[name]["body"])))
    assert size == prompt_size(post(daemon, CASES[name]["path"], **body)) + 199


@checks("reasoning-part-in-history")
def thoughts_stay_out_of_the_text(daemon, name):
    send(daemon, name)
    prompt = prompt_of(daemon, name)
    assert "assistant\nPlum.<|im_end|>" in prompt and "assistant\nFig.<|im_end|>" in prompt


@checks("last-assistant-turn-continued")
def the_last_turn_is_left_open(daemon, name):
    assert prompt_size(send(daemon, name)) == 22
    assert prompt_of(daemon, name).endswith("assistant\n1234")
    closed = send(daemon, name, continue_final_message=None)
    anew = send(daemon, name, continue_final_message=None, add_generation_prompt=None)
    assert 22 < prompt_size(closed) < prompt_size(anew)
    turns = CASES[name]["body"]["messages"]
    assert prompt_size(post(daemon, "/v1/messages", messages=turns, max_tokens=1)) == 22


@checks("stop-is-control-token")
def a_control_token_can_be_a_stop_string(daemon, name):
    *chunks, usage, _ = send(daemon, name)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == ""
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert usage["usage"]["completion_tokens"] == 1
    fields = {"logit_bias": {"1": 100}, "stop_sequences": ["<|im_start|>"], "max_tokens": 8}
    reply = post(daemon, "/v1/messages", messages=user_says("Hi"), **fields)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "<|im_start|>")


@checks("whole-numbers-as-floats")
def the_limit_holds(daemon, name):
    assert message(send(daemon, name))["content"] == " lamp" * 3


@checks("record-schema")
def the_answer_follows_the_schema(daemon, name):
    assert message(send(daemon, name))["content"].startswith('{"locked": {')


@checks("tool-properties-beside-oneof")
def the_arguments_fit_one_branch(daemon, name):
    (call,) = message(send(daemon, name))["tool_calls"]
    (tool,) = CASES[name]["body"]["tools"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), tool["function"]["parameters"])


@checks("optional-argument-after-required")
def the_optional_argument_may_follow(daemon, name):
    deltas = [event["choices"][0]["delta"] for event in send(daemon, name)[:-1]]
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert list(json.loads("".join(call["function"]["arguments"] for call in calls))) == ["z", "b"]


@checks("structured-outputs-field")
def every_constraint_holds_on_every_route(daemon, name):
    assert message(send(daemon, name))["content"] in ("kq1", "kq2")
    for constraint, pattern in (
        ({"grammar": 'root ::= "kq" digit\ndigit ::= [0-9]'}, r"kq\d"),
        ({"guided_grammar": 'start: "kq" DIGIT\nDIGIT: /[0-9]/'}, r"kq\d"),
        ({"structured_outputs": {"regex": "^k/q\\/[0-9]\n$"}}, "k/q/[0-9]\n"),
        ({"guided_choice": ["é", 'é"2']}, 'é("2)?'),
        ({"guided_json": '{"enum": ["kq"]}'}, '"kq"'),
    ):
        reply = post(daemon, "/v1/completions", prompt="Hi", max_tokens=16, **constraint)
        assert re.fullmatch(pattern, reply["choices"][0]["text"]), constraint
        assert reply["choices"][0]["finish_reason"] == "stop"
    for path, field in ROUTES.items():
        assert '"kq7"' in json.dumps(
            post(daemon, path, **{field: user_says("Hi")}, grammar='root ::= "kq7"')
        )
    for wrong in ({"grammar": "root ::= nothing"}, {"guided_regex": "(?=a)"}):
        assert daemon.send("/v1/completions", {"prompt": "Hi"} | wrong).status == 400


@checks("tokenize-messages")
def a_chat_is_tokenised(daemon, name):
    assert len(send(daemon, name)["tokens"]) == 18


@checks("v1-health")
def it_is_healthy(daemon, name):
    assert send(daemon, name) == {"status": "ok"}


@checks("doubled-v1")
def it_is_answered(daemon, name):
    assert send(daemon, name)["type"] == "message"


@checks("image-in-tool-result", "tool-reference-in-result")
def the_model_is_told_what_was_there(daemon, name):
    *earlier, last = CASES[name]["body"]["messages"]
    empty = last | {"content": [last["content"][0] | {"content": ""}]}
    size_without = prompt_size(send(daemon, name, messages=[*earlier, empty]))
    assert prompt_size(send(daemon, name)) > size_without + 3
    if "image" in name:
        assert "Left out of a request: content of type 'image'" in daemon.log.read_text()


@checks("changing-stamp")
def the_cache_survives(daemon, name):
    stamp, rest = CASES[name]["body"]["system"]
    for word in ("a1", "b2"):
        stamped = stamp | {"text": stamp["text"].replace("STAMP", word)}
        reply = send(daemon, name, system=[stamped, rest])
    assert cached(reply) >= 0.9 * prompt_size(reply)


@checks("thinking-disabled-in-chat", "short-system-with-switch")
def the_model_is_told_not_to_think(daemon, name):
    reply = send(daemon, name)
    assert "reasoning_content" not in message(reply) and prompt_size(reply) < 150
    prompt = prompt_of(daemon, name)
    assert "Reasoning Mode: /no_think" in prompt and prompt.endswith("</think>\n")
    assert prompt.count("<|im_start|>user") == 1


@checks("messages-thinks-unasked")
def thinking_must_be_asked_for(daemon, name):
    eager = eager_to_think(daemon)
    unasked = send(daemon, name, **eager)
    asked = send(daemon, name, **eager, thinking={"type": "adaptive"})
    assert unasked["content"][0]["type"] == "text" and prompt_size(unasked) < 150
    assert asked["content"][0]["type"] == "thinking"


@checks("smollm3-call-in-history")
def the_earlier_call_is_in_the_prompt(daemon, name):
    assert prompt_size(send(daemon, name)) > 400
    prompt = prompt_of(daemon, name)
    assert "### Tools" in prompt and '<tool_call>\n{"name": "log_meter", "arguments"' in prompt


@checks("smollm3-code-tag-with-tools")
def tools_ban_no_token_from_the_text(daemon, name):
    assert message(send(daemon, name))["content"].startswith("<code>")


@checks("thinking-budget")
def the_thought_is_closed_at_its_budget(daemon, name):
    eager = eager_to_think(daemon)
    reply = send(daemon, name, **eager)
    assert [block["type"] for block in reply["content"]] == ["thinking", "text"]
    assert 6 <= reply["usage"]["output_tokens_details"]["thinking_tokens"] <= 8
    fields = {"messages": user_says("Name a fruit."), "max_tokens": 40, "temperature": 0}
    same = message(post(daemon, "/v1/chat/completions", **fields, **eager, reasoning_budget=8))
    assert same["reasoning_content"] == reply["content"][0]["thinking"]
