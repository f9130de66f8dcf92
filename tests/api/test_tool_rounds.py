"""Whole rounds on real weights: a question, calls, their results, and a plain answer.

The suite's 360M model cannot show this, since it goes on calling whatever it is told.
"""

import json
import re

import pytest

from sdcpd.engine.text.tokenizer import Tokenizer
from tests.support.daemon import Daemon, user_says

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
            messages, tools=tools, tool_choice=choice, max_tokens=120, extra={"think": False}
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


def test_a_model_makes_the_calls_that_it_needs_and_then_answers(tmp_path, larger_model):
    weather = [tool("get_weather", "Get the current weather in a city.", "city")]
    files = [tool("read_file", "Read a file.", "path")]
    contacts = [
        tool("get_contact", "Get a contact's phone number.", "name"),
        tool("get_carrier", "Get the carrier of a phone number.", "number"),
    ]
    results = {
        "get_weather": "Oslo: 17 C, rain",
        "read_file": "Buy milk on Friday.",
        "get_contact": '{"phone": "555-0142"}',
        "get_carrier": '{"carrier": "Telia"}',
    }
    # SmolLM3's prompt has today's date, with which the answers could change from day to day.
    source, template = Tokenizer(larger_model).chat_template, tmp_path / "template.jinja"
    template.write_text(re.sub(r"strftime_now\(.*?\)", '"30 December 2026"', source), "utf-8")
    settings = {"models_dir": tmp_path / "store", "context": 1024, "chat_template": template}
    with Daemon(tmp_path, larger_model, "none", **settings) as own:
        made, text = converse(own, "What is the weather in Oslo?", weather, results)
        assert made == [("get_weather", "Oslo")]
        assert "17" in text and not set(text) & set("<{")
        made, text = converse(own, "What does notes.txt say?", files, results)
        assert len(made) == 1 and "milk" in text
        made, text = converse(own, "Which carrier does Omar use?", contacts, results)
        assert made == [("get_contact", "Omar"), ("get_carrier", "555-0142")]
        # After two results SmolLM2 quotes the last one before it answers, so only its end is read.
        assert "Telia" in text.splitlines()[-1] and not set(text.splitlines()[-1]) & set("<{")
