"""Schemas against real llguidance grammars, with the jsonschema package as the judge."""

import itertools
import json
import random
import string
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from sdcpd.api_errors import ApiError
from sdcpd.engine.text.grammar import Grammars
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.preparer import gbnf
from sdcpd.prompting.request import GenerationRequest, Tool
from sdcpd.prompting.schemas.enforcing import answer_rule, arguments_of, member_types
from sdcpd.prompting.schemas.rules import value_rules
from tests.support.tiny_gguf import write_gguf

FLAG, WORD = {"type": "boolean"}, {"type": "string", "maxLength": 3}
LOOKAHEAD = {"type": "string", "pattern": "^(?!x)", "maxLength": 3}


def record(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required)}


class Judge:
    def __init__(self, path):
        self.tokenizer = Tokenizer(path)
        self.ascii = set(self.tokenizer.encode(string.digits + ' "[]{},:abcdnultrefs', False))
        self.compile = Grammars(lambda: self.tokenizer).compile

    def arguments(self, schema, is_strict=False):
        arguments = arguments_of(Tool("f", "", schema, is_strict), self.compile)
        return "\n".join(["start: arguments", *arguments.json_rules("arguments")])

    def answer(self, schema):
        return f"start: {answer_rule(schema, self.compile)}"

    def accepts(self, grammar, value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        matcher = self.compile(grammar)
        for token in self.tokenizer.encode(text, False):
            if not matcher.allowed()[token]:
                return False
            matcher.advance(token)
        return bool(matcher.allowed()[self.tokenizer.eos])

    def sample(self, grammar, randomness):
        """Returns a random text of the grammar, or None if it grew long. A dead end raises."""
        matcher, tokens = self.compile(grammar), []
        closers = self.tokenizer.encode('"]},', False)
        for _ in range(150):
            allowed = np.flatnonzero(matcher.allowed()).tolist()
            if self.tokenizer.eos in allowed:
                return self.tokenizer.decode(tokens)
            allowed = [token for token in allowed if token in self.ascii] or allowed
            closing = [token for token in closers if token in allowed]
            pool = closing if closing and randomness.random() < 0.7 else allowed
            tokens.append(randomness.choice(pool))
            matcher.advance(tokens[-1])
        return None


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
    ],
)
def test_keywords_that_forbid_nothing_are_no_obstacle(judge, schema, good, bad):
    whole = record(["v"], v=schema, format=FLAG | {"$anchor": "flag"})
    for grammar in (judge.answer(whole), judge.arguments(whole, is_strict=True)):
        assert judge.accepts(grammar, {"v": good})
        assert not judge.accepts(grammar, {"v": bad})


def test_only_what_cannot_be_enforced_is_loosened(judge, caplog):
    tags = {"type": "array", "items": {"$ref": "#/$defs/tag"}, "uniqueItems": True, "maxItems": 2}
    schema = record(
        ["code"],
        code={"type": "string", "pattern": "^[a-c]$"},
        tags=tags,
        either={"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 1}]},
        lost={"$ref": "#/nowhere"},
    ) | {"$defs": {"tag": LOOKAHEAD}}
    with caplog.at_level("INFO"):
        grammar = judge.arguments(schema)
    assert caplog.messages[-1].endswith("enforced: $ref, oneOf, pattern, uniqueItems")
    assert judge.accepts(grammar, {"code": "a", "tags": ["x", "x"], "either": 0, "lost": []})
    for wrong in ({"code": "d"}, {"tags": ["long"]}, {"tags": ["a", "b", "c"]}, {"either": 1.5}):
        assert not judge.accepts(grammar, {"code": "a"} | wrong)
    with pytest.raises(ApiError, match="The schema of the tool 'f' cannot be enforced"):
        judge.arguments(schema, is_strict=True)


def test_a_schema_that_nothing_fits_is_refused_in_plain_words(judge):
    with pytest.raises(ApiError, match="no JSON value fits it"):
        judge.answer({"$ref": "#"})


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
SOUND += [{"const": "a"}, {"oneOf": [FLAG, {"$ref": "#/$defs/d"}]}]
BROKEN = [LOOKAHEAD, 7, {"type": "dict"}, {"enum": []}, {"required": True}, {"$ref": "#"}]
BROKEN += [{"anyOf": 1}, {"properties": []}, {"$ref": []}, {"minimum": 2, "maximum": 1}]


def test_whatever_a_strict_tools_grammar_permits_fits_its_schema(judge):
    randomness, num_checked = random.Random(1), 0
    for _ in range(60):
        schema = record(["v"], v=random_schema(randomness, 3, SOUND))
        if randomness.random() < 0.5 and isinstance(schema["properties"]["v"], dict):
            schema = schema["properties"]["v"]
        schema = schema | {"type": "object", "$defs": {"d": record(x=FLAG, y=WORD)}}
        try:
            grammar = judge.arguments(schema, is_strict=True)
        except ApiError:
            continue
        validator = jsonschema.Draft202012Validator(schema)
        for text in filter(None, (judge.sample(grammar, randomness) for _ in range(4))):
            validator.validate(json.loads(text))
            num_checked += 1
    assert num_checked > 100


def test_a_tool_that_is_not_strict_can_be_called_whatever_its_schema(judge):
    randomness, num_checked = random.Random(2), 0
    for _ in range(60):
        schema = record(v=random_schema(randomness, 3, SOUND + BROKEN))
        if randomness.random() < 0.5 and isinstance(schema["properties"]["v"], dict):
            schema = schema["properties"]["v"]
        schema = schema | {"$defs": {"d": random_schema(randomness, 1, SOUND + BROKEN)}}
        member_types(Tool("f", "", schema))
        for signature in arguments_of(Tool("f", "", schema), judge.compile).signatures:
            for member in signature.members.values():
                judge.compile("\n".join(["start: v", *value_rules("v", member)]))
        if text := judge.sample(judge.arguments(schema), randomness):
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
