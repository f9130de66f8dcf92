"""Schemas of answers, on every route that takes one."""

import json

import jsonschema
import pytest

from tests.support.daemon import user_says, wait_for

MARA = "Extract as JSON: Mara is 31 and lives in Oslo."
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required)}


def optional(kind):
    return {"anyOf": [{"type": kind}, {"type": "null"}], "default": None}


def request_for(path, text, schema, **strictness):
    """Returns a route's body for a schema, and the steps that lead to the text in its reply."""
    described = {"type": "json_schema", "name": "answer", "schema": schema, **strictness}
    chat, limits = {"messages": user_says(text)}, {"temperature": 0, "max_tokens": 80}
    ollama = {"format": schema, "stream": False, "options": {"temperature": 0, "num_predict": 80}}
    nested = {"type": "json_schema", "json_schema": described}
    return {
        "/api/chat": (chat | ollama, ["message", "content"]),
        "/api/generate": ({"prompt": text} | ollama, ["response"]),
        "/completion": ({"prompt": text, "json_schema": schema} | limits, ["content"]),
        "/v1/chat/completions": (
            chat | limits | {"response_format": nested},
            ["choices", 0, "message", "content"],
        ),
        "/v1/completions": (
            {"prompt": text, "response_format": nested} | limits,
            ["choices", 0, "text"],
        ),
        "/v1/messages": (
            chat | limits | {"output_config": {"format": described}},
            ["content", 0, "text"],
        ),
        "/v1/responses": (
            {"input": text, "text": {"format": described}, "temperature": 0},
            ["output", 0, "content", 0, "text"],
        ),
    }[path]


def post(daemon, path, body, status=200):
    with daemon.send(path, {"model": daemon.client.models.list().data[0].id} | body) as response:
        reply = json.load(response)
    assert response.status == status, reply
    return reply


def answer(daemon, path, text, schema, **changes):
    body, steps = request_for(path, text, schema)
    reply = post(daemon, path, body | changes)
    for step in steps:
        reply = reply[step]
    return json.loads(reply)


WITH_STRICT = ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"]


@pytest.mark.parametrize("path", [*WITH_STRICT, "/api/chat", "/api/generate", "/completion"])
def test_objects_are_closed_and_the_unenforceable_is_loosened_and_logged(tiny_daemon, path):
    # Given the chance, this model would write capital letters as a key without end.
    member = path.replace("/", "_")
    inner = record(["a"], a={"const": 1})
    tags = {"type": "array", "items": inner, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    schema = record([member], **{member: tags})
    assert answer(tiny_daemon, path, "Hi", schema) == {member: [{"a": 1}]}
    wait_for(lambda: f"`uniqueItems` of the member '{member}'" in tiny_daemon.log.read_text(), 10)


@pytest.mark.parametrize("path", WITH_STRICT)
def test_a_strict_schema_is_refused_with_the_member_and_the_reason(tiny_daemon, path):
    schema = record(item=record(code={"type": "string", "pattern": "^(?!0)"}))
    body, _ = request_for(path, "Hi", schema, strict=True)
    message = post(tiny_daemon, path, body, status=400)["error"]["message"]
    assert "`pattern` of the member 'item.code'" in message and "look-ahead" in message


def test_a_format_after_an_assistants_turn_gets_a_whole_answer(tiny_daemon):
    messages = [*user_says("Name a fruit."), {"role": "assistant", "content": "A plum is a fruit."}]
    schema = record(["fruit"], fruit={"type": "string", "maxLength": 12})
    jsonschema.validate(answer(tiny_daemon, "/api/chat", "", schema, messages=messages), schema)


def test_extraction_gives_the_data_under_the_schemas_own_names(daemon):
    person = record(["name"], name={"type": "string"}, town=optional("string"))
    assert answer(daemon, "/api/chat", MARA, person) == {"name": "Mara", "town": "Oslo"}
    person = record(person_name=optional("string"), age_years=optional("integer"))
    extracted = answer(daemon, "/v1/chat/completions", MARA, person)
    assert extracted == {"person_name": "Mara", "age_years": 31}


def pet(kind, count):
    return record(
        [count], kind={"const": kind, "default": kind, "type": "string"}, **{count: DIGIT}
    )


COLOURS = {"type": "array", "items": {"enum": ["red", "blue", "green"]}, "maxItems": 2}
PET = {
    "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    "discriminator": {"propertyName": "kind"},
}
DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}


@pytest.mark.parametrize(
    ("text", "member", "value"),
    [
        ("Two colours, in JSON.", "colours", COLOURS | {"uniqueItems": True}),
        ("A cat with 9 lives, in JSON.", "pet", PET),
        ("The price is 4.5. Give it in JSON.", "price", {"anyOf": [{"type": "number"}, DECIMAL]}),
    ],
)
def test_a_set_a_tagged_union_and_a_decimal_are_served(daemon, text, member, value):
    pets = {"Cat": pet("cat", "lives"), "Dog": pet("dog", "tricks")}
    schema = record([member], **{member: value}) | {"additionalProperties": False, "$defs": pets}
    jsonschema.validate(answer(daemon, "/v1/chat/completions", text, schema), schema)
