import json
import random

import pytest

from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.completions import TextCompletion
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api_errors import ApiError
from sdcpd.engine.text.grammar import Grammars
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.preparer.prompts import PromptEncoder
from sdcpd.protocol import codec
from sdcpd.protocol.messages import LogitOptions

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
TEXT = [{"type": "text", "text": "Hi"}]
COMMON = {
    "temperature": 1,
    "seed": 1,
    "min_p": 0.1,
    "logit_bias": {"5": 1},
    "chat_template_kwargs": {"a": 1},
}
BODIES = {
    ChatCompletion: {
        "messages": [
            {"role": "user", "content": TEXT},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]},
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "prediction": {"content": TEXT},
        "n": 2,
    },
    TextCompletion: {
        "prompt": ["a", [5]],
        "logprobs": 1,
        "stop": ["a"],
        "logit_bias": [[5, False]],
    },
    ResponsesCall: {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "ok"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    MessagesCall: {
        "system": TEXT,
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    10**30,
    10**400,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "a",
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"type": 1},
]


def mutated(value, randomness):
    if not isinstance(value, dict | list) or not value or randomness.random() < 0.15:
        return randomness.choice(ODD_VALUES)
    changed = value.copy()
    key = randomness.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = mutated(value[key], randomness)
    return changed


@pytest.mark.parametrize("adapter", BODIES)
def test_a_mutated_body_becomes_a_request_or_a_400(tiny_model, adapter):
    tokenizer, randomness = Tokenizer(tiny_model), random.Random(0)
    encoder, grammars, outcomes = PromptEncoder(tokenizer), Grammars(lambda: tokenizer), []
    for _ in range(1500):
        try:
            request = adapter(
                json.dumps(mutated(COMMON | BODIES[adapter], randomness)).encode()
            ).requests[0]
            encoder.write_grammar(request, encoder.encode(request)[1], grammars.compile)
            encoder.checked(tuple(token for token, _ in request.logit_options.bias), "logit_bias")
            codec.decode(codec.encode(request.logit_options), LogitOptions)
            outcomes.append(200)
        except ApiError as error:
            outcomes.append(error.status)
    assert set(outcomes) == {200, 400}
