"""How /api/chat reads its messages: their roles, and which call each result answers."""

import json
import random

import pytest

from sdcpd.api.dialects.ollama.generating import OllamaChat
from sdcpd.prompting.request import ChatMessage


def said(role, content="", **members):
    return {"role": role, "content": content, **members}


def chat(*messages, **members):
    body = {"model": "any", "messages": messages, **members}
    return OllamaChat(json.dumps(body).encode()).requests[0].prompt


def test_a_thinking_message_is_the_reasoning_of_the_answer_after_it():
    thought, question = said("thinking", "Something short."), said("user", "A fruit?")
    messages = chat(question, thought, said("assistant", "Plum."), thought, question).messages
    assert messages == (
        ChatMessage("user", "A fruit?"),
        ChatMessage("assistant", "Plum.", reasoning="Something short."),
        ChatMessage("user", "A fruit?"),
    )


@pytest.mark.parametrize(
    ("role", "read"),
    [
        ("developer", ChatMessage("system", "Hi.")),
        ("function", ChatMessage("tool", "Hi.")),
        ("Model", ChatMessage("assistant", "Hi.")),
        ("narrator", ChatMessage("user", "narrator: Hi.")),
    ],
)
def test_any_role_is_read(role, read):
    assert chat(said(role, "Hi."), said("user", "Go on.")).messages[0] == read


def test_every_role_is_answered(tiny_daemon):
    roles = ["developer", "control", "user", "thinking", "assistant", "function", "user"]
    body = {
        "model": tiny_daemon.client.models.list().data[0].id,
        "messages": [said(role, "Hi.") for role in roles],
        "stream": False,
        "options": {"num_predict": 4},
    }
    with tiny_daemon.send("/api/chat", body) as response:
        assert json.load(response)["message"]["content"]


@pytest.mark.parametrize("format", ["json", {"type": "object"}, "", None])
def test_an_assistants_last_message_is_continued_unless_there_is_a_format(format):
    read = chat(said("user", "A fruit?"), said("assistant", "A plum"), format=format)
    assert (len(read.messages), read.answer_start) == ((2, "") if format else (1, "A plum"))


def test_each_result_answers_the_first_open_call_that_fits_it_best():
    randomness = random.Random(0)
    for _ in range(200):
        calls = [(f"id{n}", randomness.choice("ab")) for n in range(randomness.randint(1, 5))]
        ids, names = [None, None, "id0", "id2", "lost"], [None, "a", "b", "lost"]
        results = [(randomness.choice(ids), randomness.choice(names)) for _ in range(5)]
        made = [{"id": id, "function": {"name": name}} for id, name in calls]
        answers = [said("tool", tool_call_id=id, tool_name=name) for id, name in results]
        read = chat(said("assistant", tool_calls=made), *answers).messages[1:]
        for (id, name), message in zip(results, read, strict=True):
            misfits = [(call[0] != id, call[1] != name) for call in calls]
            assert message.call_id == (calls.pop(misfits.index(min(misfits)))[0] if calls else "")
