"""The items that a history may hold on /v1/responses, and requests that only warm the cache."""

import json
import typing

import pytest
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api_errors import ApiError
from tests.support.daemon import user_says

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}}
# One asks the server to compact, and the other for a stored item. Neither stays in a history.
REFUSED = {"compaction_trigger", "item_reference"}


def read(*items, **members):
    body = {"input": [*items, *user_says("Hi")]} | members
    return ResponsesCall(json.dumps(body).encode()).requests[0]


def smallest(kind):
    """Makes a value of one of the client's types, with only the members that are required."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        members = get_type_hints(kind, include_extras=True).items()
        return {
            name: smallest(member)
            for name, member in members
            if name == "type" or typing.get_origin(member) is typing.Required
        }
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Union, typing.Required, typing.Annotated):
        return smallest(arguments[0])
    return {str: "x", int: 1, float: 1.0, bool: True, object: {}, dict: {}}.get(origin or kind, [])


@pytest.mark.parametrize("kind", typing.get_args(ResponseInputItemParam), ids=lambda k: k.__name__)
def test_every_item_of_openais_client_may_stay_in_a_history(kind):
    item = smallest(kind)
    if item["type"] in REFUSED:
        with pytest.raises(ApiError, match=item["type"]):
            read(item)
    else:
        assert read(item).prompt.messages[-1].content == "Hi"


def test_the_model_is_told_the_time_and_that_a_summary_is_missing():
    compaction = {"type": "compaction", "encrypted_content": "gAAAA"}
    reminder = {"type": "current_time_reminder", "id": "t", "current_time": "2031-05-06T07:08:09Z"}
    summary, time, _ = read(compaction, reminder).prompt.messages
    assert "left out" in summary.content and "gAAAA" not in summary.content
    assert "2031-05-06T07:08:09Z" in time.content


def update(**members):
    return {"type": "configuration_update", **members}


def test_an_effort_and_a_format_hold_until_the_next_update_of_them():
    as_flag = update(text={"format": {"type": "json_schema", "name": "flag", "schema": FLAG}})
    low = update(reasoning={"effort": "low"})
    request = read(low, as_flag, update(reasoning={}), reasoning={"effort": "high"})
    assert request.prompt.reasoning_effort == "low"
    assert request.schema["properties"] == FLAG["properties"]
    as_text = update(text={"format": {"type": "text"}}, reasoning={"effort": "none"})
    request = read(low, as_flag, as_text)
    assert (request.schema, request.prompt.thinking) == (None, False)
    with pytest.raises(ApiError, match=r"tools\.add"):
        read(update(tools={"add": 1}))


def function(name, **members):
    return {"type": "function", "name": name, **members}


SHED = {"type": "namespace", "name": "shed"}
FOUND = {"type": "tool_search_output", "tools": [function("found")]}


@pytest.mark.parametrize(
    ("items", "names"),
    [
        ([{"add": [{"definition": function("b")}]}], "a shed__saw shed__axe shell b"),
        ([{"remove": [function("a"), {"type": "shell"}]}], "shed__saw shed__axe"),
        ([{"remove": [function("saw", namespace="shed")]}], "a shed__axe shell"),
        ([{"remove": [SHED, {"type": "mcp", "server_label": "s", "name": "a"}]}], "a shell"),
        ([{"replace": []}], ""),
        ([{"replace": [{"reference": function("a")}, {"definition": function("b")}]}], "a b"),
        ([{"replace": []}, {"add": [{"reference": SHED}]}], "shed__saw shed__axe"),
        ([{"replace": []}, FOUND], "found"),
        ([FOUND, {"remove": [function("found"), SHED]}], "a shell"),
    ],
)
def test_updates_choose_the_tools_that_the_model_gets(items, names):
    shed = SHED | {"tools": [function("saw"), function("axe")]}
    items = [item if "type" in item else update(tools=item) for item in items]
    request = read(*items, tools=[function("a"), shed, {"type": "shell"}])
    assert [tool.name for tool in request.prompt.tools] == names.split()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_prewarming_fills_the_cache_and_gives_no_output(tiny_daemon, is_streamed):
    create = tiny_daemon.client.responses.create
    asked = {"model": "local", "input": f"Warm {is_streamed}. " * 10, "max_output_tokens": 20}
    warmed = create(**asked, prompt_cache_options={"prewarm": True}, stream=is_streamed)
    if is_streamed:
        events = list(warmed)
        kinds = [event.type.removeprefix("response.") for event in events]
        assert set(kinds[:-1]) == {"created", "in_progress"} and kinds[-1] == "completed"
        warmed = events[-1].response
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    assert warmed.timings["predicted_n"] == 1
    answered = create(**asked, prompt_cache_options={"prewarm": False})
    assert answered.usage.output_tokens == 20
    assert answered.usage.input_tokens_details.cached_tokens >= warmed.usage.input_tokens - 1
