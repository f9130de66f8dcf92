"""The official clients' helpers, against the real daemon."""

import json
import math
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.daemon import BY_LOOKUP, user_says
from tests.support.texts import STORY

QUESTION = "Explain how a kettle works."
PLAINLY = {"speculative": False, "cache_prompt": False}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    has_harbour: bool


class Trip(pydantic.BaseModel):
    start: Place
    end: Place
    by: Literal["train", "ferry"]


class Lamp(pydantic.BaseModel):
    """Switches the lamp."""

    state: Literal["on", "off"]


TRIP = "Describe a ferry trip from Oslo to Kiel as JSON."
LAMP = {"name": "set_lamp", "description": "Switches the lamp."}


def claude_at(daemon):
    return anthropic.Anthropic(base_url=daemon.url, api_key="any", max_retries=0)


def test_structured_output_follows_references_and_its_forced_text_is_drafted(daemon):
    request = {
        "model": "any",
        "messages": user_says(TRIP),
        "response_format": Trip,
        "temperature": 0,
    }
    reply = daemon.client.chat.completions.parse(
        **request, extra_body={"cache_prompt": False} | BY_LOOKUP
    )
    assert isinstance(reply.choices[0].message.parsed.end, Place)
    assert reply.timings["draft_n_accepted"] > reply.usage.completion_tokens / 3
    plain = daemon.client.chat.completions.parse(**request, extra_body=PLAINLY)
    assert plain.choices[0].message.content == reply.choices[0].message.content
    text = daemon.say(
        "Give the name of one fruit as JSON.",
        response_format={"type": "json_object"},
        max_tokens=200,
    )
    assert isinstance(json.loads(text), dict)


def test_the_stream_helper_assembles_a_call_whose_result_can_be_sent_back(daemon):
    messages, tools = user_says("Turn the lamp off."), [openai.pydantic_function_tool(Lamp)]
    choice = {"type": "function", "function": {"name": "Lamp"}}
    with daemon.client.chat.completions.stream(
        model="any", messages=messages, tools=tools, tool_choice=choice, temperature=0
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Lamp) and not message.content
    messages += [message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    assert daemon.say(messages, tools=tools, tool_choice="none", max_tokens=8)


def test_several_choices_differ_are_repeatable_and_share_their_prompt(tiny_daemon):
    options = {"n": 3, "seed": 4, "temperature": 1.2, "max_tokens": 10}
    reply = tiny_daemon.chat("Name a boat.", **options)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and reply.usage.prompt_tokens < 40
    assert texts[0] == tiny_daemon.say("Name a boat.", **options | {"n": 1})
    streamed = ["", "", ""]
    for chunk in tiny_daemon.chat("Name a boat.", **options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


@pytest.mark.parametrize(
    "logit_options",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repeat_penalty": 3},
        {"logit_bias": dict.fromkeys(map(str, range(70, 80)), -100)},  # B to K
    ],
    ids=lambda logit_options: next(iter(logit_options)),
)
def test_shaping_changes_the_text_alike_with_and_without_speculation(tiny_daemon, logit_options):
    options = {"max_tokens": 40, "extra": logit_options | BY_LOOKUP}
    plain = tiny_daemon.say(QUESTION, max_tokens=40, extra=logit_options | PLAINLY)
    drafted = tiny_daemon.chat(
        QUESTION, **options, prediction={"type": "content", "content": plain}
    )
    assert tiny_daemon.say(QUESTION, max_tokens=40) != plain == drafted.choices[0].message.content
    assert drafted.timings["draft_n_accepted"] > 0


def test_min_p_narrows_the_choice(tiny_daemon):
    hot = tiny_daemon.say(QUESTION, max_tokens=12, temperature=1.9, extra={"min_p": 1})
    assert hot == tiny_daemon.say(QUESTION, max_tokens=12)


def test_logprobs_are_the_targets_own_whatever_the_sampling(daemon):
    def first(**fields):
        options = {"model": "any", "prompt": "The sky is", "max_tokens": 1, "logprobs": 20}
        return daemon.client.completions.create(**options, **fields).choices[0].logprobs

    greedy, forced = first(temperature=0), first(temperature=2, logit_bias={"17559": 100})
    assert greedy.top_logprobs == forced.top_logprobs
    assert 0.2 < sum(map(math.exp, greedy.top_logprobs[0].values())) < 1
    assert forced.tokens == [" lamp"] and forced.token_logprobs[0] < -5


def test_a_prediction_is_drafted_from_and_changes_nothing(tiny_daemon):
    options = {
        "max_tokens": 60,
        "extra": {"cache_prompt": False, "token_origins": True} | BY_LOOKUP,
    }
    text = tiny_daemon.say(QUESTION, **options)
    chunks = tiny_daemon.chat(
        QUESTION, **options, prediction={"type": "content", "content": text}, stream=True
    )
    tokens = [token for chunk in chunks for token in chunk.choices[0].token_origins["tokens"]]
    assert "".join(token["text"] for token in tokens) == text
    assert sum(token["origin"] == "lookup" for token in tokens) > 30


def test_tokens_go_there_and_back_and_serve_as_prompts(daemon):
    text = f"<|im_start|>猫 {STORY[:40]}"
    tokens = json.load(daemon.send("/tokenize", {"content": text}))["tokens"]
    assert tokens[0] == 1
    assert json.load(daemon.send("/detokenize", {"tokens": tokens}))["content"] == text
    assert daemon.send("/detokenize", {"tokens": [-1]}).status == 400
    reply = daemon.client.completions.create(
        model="any", prompt=[tokens, tokens[:3]], max_tokens=3, temperature=0, echo=True
    )
    same = daemon.client.completions.create(model="any", prompt=text, max_tokens=3, temperature=0)
    assert len(reply.choices) == 2 and reply.choices[0].text == text + same.choices[0].text


def test_responses_whole_streamed_and_parsed(daemon):
    responses = daemon.client.responses
    request = {"model": "any", "input": QUESTION, "temperature": 0, "max_output_tokens": 16}
    whole = responses.create(**request)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert whole.output_text == daemon.say(QUESTION, max_tokens=16)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with responses.stream(model="any", input=TRIP, text_format=Trip, temperature=0) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Trip.model_validate_json(
            "".join(deltas)
        )
    assert responses.retrieve(whole.id).output == whole.output


def test_responses_with_tools(tiny_daemon):
    items = user_says("Turn the lamp off.")
    tools = [{"type": "function", **LAMP, "parameters": Lamp.model_json_schema()}]
    request = {"model": "any", "tools": tools, "temperature": 0}
    choice = {"type": "function", "name": "set_lamp"}
    with tiny_daemon.client.responses.stream(
        **request, input=items, tool_choice=choice, max_output_tokens=200
    ) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.type, call.name) == ("function_call", "set_lamp")
    Lamp.model_validate_json(call.arguments)
    items += [
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Done."},
    ]
    second = tiny_daemon.client.responses.create(**request, input=items, max_output_tokens=4)
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


def test_messages_whole_streamed_and_counted(daemon):
    claude = claude_at(daemon)
    request = {"model": "any", "messages": user_says(QUESTION), "system": "Be brief."}
    options = {"max_tokens": 16, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**request, **options)
    anthropic.types.Message.model_validate(whole.to_dict())
    text, usage = whole.content[0].text, whole.usage
    assert (whole.stop_reason, usage.output_tokens) == ("max_tokens", 16)
    counted = claude.messages.count_tokens(**request).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    with claude.messages.stream(**request, **options, stop_sequences=[text[20:26]]) as stream:
        stopped = stream.get_final_message()
    assert stopped.content[0].text == text.partition(text[20:26])[0]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[20:26])

    start, _, rest = text.partition(" ")
    request["messages"].append({"role": "assistant", "content": start})
    assert claude.messages.create(**request, **options).content[0].text.startswith(f" {rest}")


def test_messages_with_tools_and_errors_in_their_own_shape(tiny_daemon):
    claude = claude_at(tiny_daemon)
    messages = user_says("Turn the lamp off.")
    request = {
        "model": "any",
        "max_tokens": 200,
        "extra_body": {"temperature": 0},
        "tools": [LAMP | {"input_schema": Lamp.model_json_schema()}],
    }
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with claude.messages.stream(**request, messages=messages, tool_choice=choice) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "set_lamp")
    Lamp.model_validate(call.input)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Done."}],
    }
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    request["max_tokens"] = 4
    assert (
        claude.messages.create(**request, messages=messages, tool_choice={"type": "none"})
        .content[0]
        .text
    )

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**request, messages=[{"role": "user", "content": [image]}])
    assert (
        raised.value.body["type"] == "error" and "'image'" in raised.value.body["error"]["message"]
    )


def test_what_is_not_served_is_refused_by_name(daemon):
    with pytest.raises(openai.BadRequestError, match="an embedding model"):
        daemon.client.embeddings.create(model="any", input="a")
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "fruit"}}}},
        {"tool_choice": "required"},
        {"logit_bias": {"49152": 1}},
        {"chat_template_kwargs": {"messages": []}},
    ):
        response = daemon.send("/v1/chat/completions", {"messages": user_says("Hi"), **fields})
        assert (response.status, json.load(response)["error"]["param"]) == (400, next(iter(fields)))
