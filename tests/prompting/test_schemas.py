"""Schemas against real llguidance grammars, with the jsonschema package as the judge."""

import itertools
import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from sdcpd.api_errors import ApiError
from sdcpd.preparer import gbnf
from sdcpd.prompting.request import GenerationRequest, Tool
from sdcpd.prompting.schemas.enforcing import arguments_of, member_types
from sdcpd.prompting.schemas.rules import value_rules
from sdcpd.protocol.logit_processor import GrammarFailed
from tests.support.schema_judge import Judge
from tests.support.tiny_gguf import write_gguf

FLAG, WORD = {"type": "boolean"}, {"type": "string", "maxLength": 3}
LOOKAHEAD = {"type": "string", "pattern": "^(?!x)", "maxLength": 3}


def record(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required)}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(write_gguf(tmp_path_factory.mktemp("schemas") / "tiny.gguf"))


def test_optional_arguments_come_in_any_order_and_once(judge):
    grammar = judge.arguments(record(["z"], a=FLAG, é=FLAG, z=FLAG))
    for length in range(5):
        for keys in itertools.product("aéz?", repeat=length):
            text = "{" + ", ".join(f'"{key}": true' for key in keys) + "}"
            is_valid = "z" in keys and "?" not in keys and len(set(keys)) == length
            assert judge.accepts(grammar, text) == is_valid, text


def test_so_do_those_of_inner_objects(judge):
    edit = record(["new"], all=FLAG, new=WORD, then={"$ref": "#/definitions/edit"})
    edits = {"type": "array", "items": {"$ref": "#/definitions/edit"}, "minItems": 1}
    schema = record(edits={"anyOf": [edits, {"type": "null"}]}) | {"definitions": {"edit": edit}}
    grammar = judge.arguments(schema, is_strict=True)
    last = {"new": "b", "all": True}
    assert judge.accepts(grammar, {"edits": [last, {"then": last, "new": "a"}]})
    assert not judge.accepts(grammar, {"edits": [{"all": True}]})
    assert not judge.accepts(grammar, {"edits": []})


def test_unlisted_members_come_only_where_the_schema_asks_for_them(judge):
    grammar = judge.arguments(record(a=FLAG) | {"additionalProperties": {"type": "integer"}})
    assert judge.accepts(grammar, {"ab": 1, "a": True, "": 2})
    assert not judge.accepts(grammar, {"a": 1})
    assert judge.accepts(judge.arguments({"type": "object"}), {"any": [1, {"thing": None}]})
    assert not judge.accepts(judge.arguments(record()), {"any": 1})


A, B = record(["a"], a=FLAG), record(["b"], b=FLAG)
CHAIN = {"allOf": [{"$ref": "#/$defs/a"}, record(next={"$ref": "#/$defs/chain"})]}


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        (A, {"a": True}),
        ({"type": "array", "items": A, "maxItems": 2}, [{"a": True}]),
        ({"type": "array", "prefixItems": [A, B], "items": False}, [{"a": True}, {"b": True}]),
        ({"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}, {"a": True}),
        ({"$ref": "#named"}, {"a": True}),
        ({"allOf": [{"$ref": "#/$defs/a"}, B]}, {"a": True, "b": True}),
        ({"allOf": [record(x=A), record(x=B)]}, {"x": {"a": True, "b": True}}),
        ({"allOf": [{"type": "array", "items": A}, {"maxItems": 1}]}, [{"a": True}]),
        ({"$ref": "#/$defs/chain"}, {"a": True, "next": {"a": True, "next": {"a": False}}}),
        (record(a=FLAG, b=FLAG) | {"anyOf": [{"required": ["a"]}, B]}, {"a": True}),
        (record(["a", "b"], a=FLAG), {"a": True, "b": 1}),
        (A | {"minProperties": 1}, {"a": True}),
        (A | {"unevaluatedProperties": False}, {"a": True}),
        ({"type": "object", "patternProperties": {"^x": A}}, {"xy": {"a": True}}),
    ],
)
def test_every_object_is_closed_and_keeps_all_that_its_parts_list(judge, schema, good):
    whole = record(["v"], v=schema) | {"$defs": {"a": A | {"$anchor": "named"}, "chain": CHAIN}}
    text = json.dumps({"v": good})
    for grammar in (judge.answer(whole), judge.arguments(whole, is_strict=True)):
        assert judge.accepts(grammar, text)
        for end in re.finditer("}", text):
            assert not judge.accepts(
                grammar, f'{text[: end.start()]}, "z": true{text[end.start() :]}'
            )


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object"},
        {"type": "object", "required": ["a"]},
        {"allOf": [{"type": "object"}, {"required": ["a"]}]},
        A | {"additionalProperties": True},
        A | {"unevaluatedProperties": FLAG},
        A | {"minProperties": 2},
        {"allOf": [A, {"minProperties": 2}]},
        {"allOf": [A, {"additionalProperties": FLAG}]},
    ],
)
def test_an_answer_may_have_other_members_if_its_schema_asks_for_them(judge, schema):
    assert judge.accepts(judge.answer(schema), {"a": True, "z": True})


@pytest.mark.parametrize("num_required", [1, 70])
def test_an_object_may_have_more_members_than_a_parameter_has_bits(judge, num_required):
    names = [f"m{number}" for number in range(480)]
    grammar = judge.arguments(record(names[:num_required], **dict.fromkeys(names, FLAG)), True)
    value = dict.fromkeys([*names[64:num_required], names[-1], *names[:num_required]], True)
    assert judge.accepts(grammar, value)
    del value["m0"]
    assert not judge.accepts(grammar, value)


def test_an_object_too_wide_for_the_parser_is_refused_before_the_answer_begins(judge):
    def wide(count):
        return record(**{f"m{number}": FLAG for number in range(count)})

    assert judge.accepts(judge.answer(wide(480)), {"m0": True, "m479": False})
    with pytest.raises(ApiError, match="more than 480 optional members"):
        judge.answer(wide(520))
    loosened = judge.arguments(wide(520) | {"additionalProperties": False})
    assert judge.accepts(loosened, {"m519": True})


def test_branches_beside_properties_add_their_members(judge):
    drip = record(["drip"], mode={"const": "a"}, drip=FLAG)
    mist = record(["mist"], mode={"const": "b"}, mist=FLAG, hours={"type": "integer"})
    schema = record(["mode"], mode={"enum": ["a", "b"]}) | {"oneOf": [drip, mist]}
    grammar = judge.arguments(schema, is_strict=True)
    assert judge.accepts(grammar, {"mode": "a", "drip": True})
    assert judge.accepts(grammar, {"hours": 2, "mist": True, "mode": "b"})
    assert not judge.accepts(grammar, {"mode": "a", "mist": True})
    assert not judge.accepts(grammar, {"mode": "a"})


def test_a_tagged_union_as_pydantic_writes_it_is_enforced(judge):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    grammar = judge.answer(Owner.model_json_schema())
    assert judge.accepts(grammar, {"pet": {"kind": "cat", "lives": 9}})
    assert not judge.accepts(grammar, {"pet": {"kind": "cat"}})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": FLAG},
            {"k": True},
            {"k": 1},
        ),
        ({"type": "array", "uniqueItems": False, "minContains": 1}, [1, 1], 1),
        ({"type": "integer", "format": "int32", "deprecated": True, "if": FLAG}, 1, 1.5),
        ({"type": "BOOLEAN", "nullable": True}, None, 1),
        ({"anyOf": [{"not": {}}, FLAG]}, True, None),
        ({"type": "integer", "maximum": 9007199254740991, "minimum": None}, 7, "7"),
        ({"$ref": "#/properties/format"}, True, 1),
        ({"$ref": "#flag"}, True, 1),
        (FLAG | {"properties": {}, "required": True, "minProperties": "1"}, True, 1),
    ],
)
def test_keywords_that_forbid_nothing_are_no_obstacle(judge, schema, good, bad):
    whole = record(["v"], v=schema, format=FLAG | {"$anchor": "flag"})
    for grammar in (judge.answer(whole), judge.arguments(whole, is_strict=True)):
        assert judge.accepts(grammar, {"v": good})
        assert not judge.accepts(grammar, {"v": bad})


@pytest.mark.parametrize("use", ["answer", "arguments"])
def test_only_what_cannot_be_enforced_is_loosened(judge, caplog, use):
    grammar_for = getattr(judge, use)
    tags = {"type": "array", "items": {"$ref": "#/$defs/tag"}, "uniqueItems": True, "maxItems": 2}
    schema = record(
        ["code"],
        code={"type": "string", "pattern": "^[a-c]$"},
        tags=tags,
        either={"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 1}]},
        lost={"$ref": "#/nowhere"},
    ) | {"$defs": {"tag": LOOKAHEAD}}
    with caplog.at_level("INFO"):
        grammar = grammar_for(schema, is_strict=False)
    assert "(?!x)" not in caplog.text
    lost = re.findall(r"`(\S+)` of the member '(\w+)'", caplog.messages[-1])
    assert dict(lost) == {
        "$ref": "lost",
        "oneOf": "either",
        "pattern": "tags",
        "uniqueItems": "tags",
    }
    assert judge.accepts(grammar, {"code": "a", "tags": ["x", "x"], "either": 0, "lost": []})
    for wrong in ({"code": "d"}, {"tags": ["long"]}, {"tags": ["a", "b", "c"]}, {"either": 1.5}):
        assert not judge.accepts(grammar, {"code": "a"} | wrong)
    assert not judge.accepts(grammar, {"code": "a", "unlisted": 1})
    with pytest.raises(ApiError, match=r"`pattern` of the member 'tags': .*look-ahead"):
        grammar_for(record(order=record(["code"]), tags=tags) | {"$defs": schema["$defs"]}, True)
    with pytest.raises(ApiError, match=r"`uniqueItems` of the member 'order\.tags': a grammar"):
        order = {"$defs": {"order": record(tags={"uniqueItems": True})}}
        grammar_for(record(order={"$ref": "#/$defs/order"}) | order, True)


CARD = {"if": record(a={"const": True}), "then": B}
COUNT = {"type": "integer"}
MANY_KEYS = {"enum": [f"k{number}" for number in range(600)]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A | CARD, {"a": True, "b": True}, {"a": True, "z": 1}),
        (A | {"allOf": [CARD]}, {"a": True, "b": True}, {"a": True, "z": 1}),
        (A | {"dependentSchemas": {"a": B}}, {"a": True, "b": True}, {"a": True, "z": 1}),
        (A | {"dependentRequired": {"a": ["b"]}}, {"a": True, "b": 1}, {"a": True, "z": 1}),
        ({"allOf": [A, {"$ref": "other.json"}]}, {"a": True, "z": 1}, {"z": 1}),
        (A | {"patternProperties": {"^(?!a)": COUNT}}, {"a": True, "z": 1}, {"a": True, "z": "1"}),
        (
            A | {"patternProperties": {"^x": COUNT, "y$": COUNT}, "additionalProperties": True},
            {"a": True, "z": "1"},
            {"z": 1},
        ),
        ({"type": "object", "patternProperties": {r"^\bab": COUNT}}, {"ab": 1}, {"ab": "1"}),
        ({"propertyNames": MANY_KEYS, "additionalProperties": COUNT}, {"k599": 1}, {"k1": "1"}),
        (record(n=FLAG) | {"anyOf": [A, B]}, {"a": True, "b": True}, {"a": True, "b": 1}),
        (record(), {"any": 1}, 1),
    ],
)
def test_closing_forbids_no_member_that_a_schema_asks_for(judge, schema, good, bad):
    for grammar_for in (judge.answer, judge.arguments):
        grammar = grammar_for(record(["v"], v=schema), is_strict=False)
        assert judge.accepts(grammar, {"v": good})
        assert not judge.accepts(grammar, {"v": bad})


def test_a_schema_with_more_losses_than_trials_is_served(judge, monkeypatch):
    monkeypatch.setattr("sdcpd.prompting.schemas.loosening.MAX_TRIALS", 5)
    sets = {f"m{n}": {"type": "array", "uniqueItems": True, "maxItems": n} for n in range(20)}
    grammar = judge.answer(record(**sets), is_strict=False)
    assert judge.accepts(grammar, {"m1": [1]}) and not judge.accepts(grammar, {"m1": [1, 2]})
    words = {f"m{n}": LOOKAHEAD | {"maxLength": n} for n in range(20)}
    assert judge.accepts(judge.answer(record(**words), is_strict=False), {"m1": "a"})


def test_a_schema_that_nothing_fits_is_refused_in_plain_words(judge):
    with pytest.raises(ApiError, match="no JSON value fits it"):
        judge.answer({"$ref": "#"}, is_strict=False)


def test_the_types_of_arguments_are_found_behind_references_and_branches():
    maybe = {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}
    schema = record(a=maybe, b={"enum": [1, "1"]}) | {"$defs": {"word": WORD}}
    schema["oneOf"] = [record(c=FLAG), record(c={"type": "array"})]
    assert member_types(Tool("f", "", schema)) == {
        "a": {"string", "null"},
        "b": {"integer", "string"},
        "c": {"boolean", "array"},
    }


def random_schema(randomness, depth, leaves):
    if depth == 0 or randomness.random() < 0.2:
        return randomness.choice(leaves)

    def inner():
        return random_schema(randomness, depth - 1, leaves)

    def some_record():
        names = randomness.sample("abcd", randomness.randint(0, 3))
        required = [name for name in "abcd" if randomness.random() < 0.25]
        others = randomness.choice([{}, {}, {"additionalProperties": randomness.choice(leaves)}])
        return record(required, **{name: inner() for name in names}) | others

    match randomness.randrange(6):
        case 0:
            return {"type": "array", "items": inner(), "minItems": randomness.randint(0, 2)}
        case 1:
            return {"anyOf": [inner(), inner()]}
        case 2:
            keyword = randomness.choice(["anyOf", "oneOf", "allOf"])
            return some_record() | {keyword: [some_record(), some_record()]}
    return some_record()


SOUND = [FLAG, WORD, True, False, {"enum": [1, None]}, {"const": 1}, {"$ref": "#/$defs/d"}]
SOUND += [{"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": FLAG}]
SOUND += [{"const": "a"}, {"oneOf": [FLAG, {"$ref": "#/$defs/d"}]}]
BROKEN = [LOOKAHEAD, 7, {"type": "dict"}, {"enum": []}, {"required": True}, {"$ref": "#"}]
BROKEN += [{"propertyNames": each} for each in (7, False, {"format": []}, {"minLength": "x"})]
BROKEN += [{"discriminator": {"propertyName": "a"}, "required": 1}, {"minProperties": "2"}]
BROKEN += [{"anyOf": 1}, {"properties": []}, {"$ref": []}, {"minimum": 2, "maximum": 1}]


@pytest.mark.parametrize("use", ["answer", "arguments"])
def test_whatever_a_strict_schemas_grammar_permits_fits_it(judge, use):
    randomness, num_checked = random.Random(1), 0
    for _ in range(60):
        schema = record(["v"], v=random_schema(randomness, 3, SOUND))
        if randomness.random() < 0.5 and isinstance(schema["properties"]["v"], dict):
            schema = schema["properties"]["v"]
        schema = schema | {"type": "object", "$defs": {"d": record(x=FLAG, y=WORD)}}
        try:
            grammar = getattr(judge, use)(schema, is_strict=True)
        except ApiError:
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for text in filter(None, (judge.sample(grammar, randomness) for _ in range(4))):
            validator.validate(json.loads(text))
            num_checked += 1
    assert num_checked > 100


def test_a_schema_that_is_not_strict_is_served_whatever_it_holds(judge):
    randomness, num_checked = random.Random(2), 0
    for _ in range(60):
        schema = record(v=random_schema(randomness, 3, SOUND + BROKEN))
        if randomness.random() < 0.5 and isinstance(schema["properties"]["v"], dict):
            schema = schema["properties"]["v"]
        schema = schema | {"$defs": {"d": random_schema(randomness, 1, SOUND + BROKEN)}}
        member_types(Tool("f", "", schema))
        arguments = arguments_of(Tool("f", "", schema), judge.compile)
        for signature in arguments.signatures:
            for member in signature.members.values():
                judge.compile("\n".join(["start: v", *value_rules("v", member)]))
        judge.sample(judge.answer(schema | {"type": "object"}, is_strict=False), randomness)
        grammar = "\n".join(["start: arguments", *arguments.json_rules("arguments")])
        if text := judge.sample(grammar, randomness):
            assert isinstance(json.loads(text), dict)
            num_checked += 1
    assert num_checked > 40


def test_gbnf_is_converted_or_refused(judge):
    source = '# A list.\nroot ::= item ("," item)*\nitem ::= [a-c]{2} | "(" root ")"\n'
    grammar = gbnf.converted(GenerationRequest("", gbnf=source)).grammar
    assert judge.accepts(grammar, "ab,(cc,aa)")
    assert not judge.accepts(grammar, "ab,d")
    for wrong in ("root ::= missing", 'other ::= "a"', 'root ::= "\\', "root ::= " + "(" * 5000):
        with pytest.raises(ApiError, match="not valid GBNF"):
            gbnf.converted(GenerationRequest("", gbnf=wrong))


def test_a_grammar_that_cannot_be_followed_is_refused_with_the_cause(judge):
    endless = gbnf.converted(GenerationRequest("", gbnf="root ::= root")).grammar
    for grammar, cause in ((endless, "a rule can never end"), ("start: /(?!a)b/", "look-ahead")):
        with pytest.raises(GrammarFailed, match=cause):
            judge.compile(grammar).allowed()
