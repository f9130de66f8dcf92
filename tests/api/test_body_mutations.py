"""Whatever is done to a body, reading it gives a call or a 400, and never another exception."""

import json
import pickle
import random

import pytest

from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.llama_server.completion import NativeCompletion, NativeInfill
from sdcpd.api.dialects.ollama.generating import OllamaChat, OllamaGenerate
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.completions import TextCompletion
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api_errors import ApiError
from sdcpd.preparer import gbnf
from sdcpd.prompting.defaults import ModelDefaults
from sdcpd.prompting.request import Chat
from sdcpd.prompting.schemas.enforcing import member_types
from sdcpd.protocol import codec

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
TEXT = [{"type": "text", "text": "Hi"}]
GRAMMAR = {"syntax": "regex", "definition": "a+"}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA, "defer_loading": True}
COMMON = {
    "top_k": 2.0,
    "repeat_last_n": -1,
    "logit_bias": [[5, False]],
    "thinking": {"type": "enabled", "budget_tokens": 8},
    "reasoning": {"effort": "low", "summary": "auto"},
    "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "none"},
}
BODIES = {
    ChatCompletion: {
        "messages": [
            {"role": "developer", "content": "x-anthropic-billing-header: a=b;"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": TEXT}],
                "tool_calls": [
                    {"id": "1", "function": {"name": "f", "arguments": {"a": 1}}},
                    {"id": "2", "custom": {"name": "c", "input": "a"}},
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": TEXT},
            {"role": "assistant", "content": "So", "reasoning": "Hm"},
        ],
        "tools": [
            {"type": "function", "function": FUNCTION},
            {"type": "custom", "custom": {"name": "c", "format": {"grammar": GRAMMAR}}},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": "auto",
                "tools": [{"type": "custom", "custom": {"name": "c"}}],
            },
        },
        "continue_final_message": True,
    },
    TextCompletion: {
        "prompt": ["a", [5.0]],
        "n": 2,
        "seed": 1,
        "grammar": 'root ::= "a"+',
        "structured_outputs": {"json": None, "regex": "", "choice": None},
    },
    ResponsesCall: {
        "instructions": "Be brief.",
        "input": [
            {"type": "additional_tools", "tools": [{"type": "shell", "environment": {}}]},
            {"type": "item_reference", "id": "rs_1"},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "output": [{"stdout": "", "outcome": {"type": "exit"}}]},
            {"type": "tool_search_output", "tools": [FUNCTION]},
            {"role": "user", "content": TEXT},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]},
            {"type": "custom", "name": "c", "format": GRAMMAR},
            {"type": "tool_search", "execution": "client"},
        ],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "include": ["reasoning.encrypted_content"],
    },
    MessagesCall: {
        "system": TEXT,
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "content", "content": TEXT}}],
            },
            {"role": "assistant", "content": [{"type": "tool_use", "name": "bash", "input": {}}]},
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "content": [{"type": "tool_reference", "tool_name": "f"}],
                    },
                    {"type": "search_result", "source": "s", "content": TEXT},
                ],
            },
        ],
        "tools": [
            {"name": "f", "input_schema": SCHEMA, "defer_loading": True},
            {"name": "bash", "type": "bash_20250124"},
        ],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": {"effort": "low"},
        "guided_json": json.dumps(SCHEMA),
        "max_tokens": 0,
    },
    OllamaChat: {
        "model": "m",
        "messages": [
            {"role": "user", "content": "Hi", "images": ["AAAA"]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f", "content": "1"},
            {"role": "user", "content": "So?"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "format": SCHEMA,
        "think": "low",
        "keep_alive": "1h30m",
        "options": {"seed": -1, "num_predict": 5.0, "stop": ["a"], "top_p": 0.5, "mirostat": 0},
        "logprobs": True,
        "top_logprobs": 2,
    },
    OllamaGenerate: {"name": "m", "prompt": "a", "system": "b", "raw": False, "keep_alive": 5},
    NativeCompletion: {"prompt": [5], "n_predict": 0, "stop": "a", "t_max_predict_ms": 5},
    NativeInfill: {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"text": "c", "filename": "d"}],
        "prompt": "e",
        "n_indent": 2,
        "response_fields": ["content"],
    },
}
ODD_VALUES = [None, True, -1, 0, 10**400, 1e300, 0.5, float("nan"), float("inf"), "", "a", "\ud800"]
ODD_VALUES += [[], [[]], [None], [{}], {}, {"type": 1}, {"type": []}, {"type": "text"}]


def places(value):
    """Each container inside `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(body, randomness):
    """A value is replaced by an odd one or by one from elsewhere in the body, or is taken out."""
    text = json.dumps(body)
    body = json.loads(text)
    for _ in range(randomness.randint(1, 2)):
        container, key = randomness.choice(list(places(body)))
        donor, donors_key = randomness.choice(list(places(json.loads(text))))
        container[key] = randomness.choice([randomness.choice(ODD_VALUES), donor[donors_key]])
        if randomness.random() < 0.2:
            del container[key]
    return json.dumps(body).encode()


def read(adapter, data):
    """Goes as far as a request can without a model."""
    call = pickle.loads(pickle.dumps(adapter(data)))
    for request in call.requests:
        request = gbnf.converted(ModelDefaults(system="S").applied_to(request))
        assert codec.decode(codec.encode(request.sampling), type(request.sampling))
        for tool in request.prompt.tools if isinstance(request.prompt, Chat) else ():
            member_types(tool)


@pytest.mark.parametrize("adapter", BODIES)
def test_a_mutated_body_is_read_or_refused(adapter):
    body, randomness, refusals = COMMON | BODIES[adapter], random.Random(0), []
    read(adapter, json.dumps(body).encode())
    for _ in range(1000):
        try:
            read(adapter, mutated(body, randomness))
        except ApiError as error:
            refusals.append(pickle.loads(pickle.dumps(error)))
    assert 200 < len(refusals) < 900
    for error in refusals:
        assert error.status == (404 if "Item with id" in str(error) else 400)
        assert "\n" not in error.summary
        assert json.dumps(str(error)) in json.dumps(adapter.error_body(error))


@pytest.mark.parametrize("adapter", BODIES)
def test_damaged_bytes_are_read_or_refused(adapter):
    whole, randomness = json.dumps(COMMON | BODIES[adapter]).encode(), random.Random(0)
    statuses = set()
    for _ in range(300):
        start = randomness.randrange(len(whole))
        data = whole[:start] + randomness.randbytes(1) + whole[start + randomness.randrange(3) :]
        try:
            read(adapter, data)
            statuses.add(200)
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}
