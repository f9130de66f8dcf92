"""Whole rounds on real weights: a question, calls, their results, and a plain answer.

The suite's 360M model cannot show this, since it goes on calling whatever it is told.
"""

import json

import pytest

from sdcpd.config.settings import Config
from sdcpd.models.store import ModelStore
from tests.support.daemon import Daemon, user_says

# The default model, and one with a tool format of its own. They are too large to fetch for a test.
LARGER_MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0", "HuggingFaceTB/SmolLM3-3B:Q4_K_M"]
MAX_TURNS = 4


def tool(name, description, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def converse(daemon, question, tools, results):
    """Runs calls as an agent does. Returns their names and arguments, and the answer."""
    messages, made, num_sent = user_says(question), [], 0
    for _ in range(MAX_TURNS):
        # The first call is forced, since what is tested is the way on from its result.
        choice = "auto" if made else {"type": "function", "function": tools[0]["function"]}
        reply = daemon.chat(
            messages, tools=tools, tool_choice=choice, max_tokens=60, extra={"think": False}
        )
        assert reply.usage.prompt_tokens_details.cached_tokens >= num_sent
        message, num_sent = reply.choices[0].message, reply.usage.prompt_tokens
        if not message.tool_calls:
            return made, message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            made.append((call.function.name, *json.loads(call.function.arguments).values()))
            result = results[call.function.name]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    pytest.fail(f"It made only calls: {made}")


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGER_MODELS)
def test_a_model_makes_each_call_once_and_then_answers(tmp_path, name):
    if not (stored := ModelStore(Config().models_path).named(name)):
        pytest.skip(f"needs `sdcpd pull {name}`")
    tools = [
        tool("read_file", "Read a text file.", "path"),
        tool("get_balance", "Get the balance for a user id.", "user_id"),
    ]
    results = {"read_file": "user_id = u77", "get_balance": '{"balance": 415}'}
    question = "Read the user id in id.txt, then get that user's balance."
    settings = {"models_dir": tmp_path / "store", "context": 1024}
    with Daemon(tmp_path, stored.parts[0], "none", **settings) as own:
        made, text = converse(own, question, tools, results)
    assert made == [("read_file", "id.txt"), ("get_balance", "u77")]
    assert "415" in text and not set(text) & set("<{")
