"""The schemas that Pydantic and Zod write for ordinary types, as answers and as tools' arguments.

Each line of zod_schemas.jsonl has what `z.toJSONSchema(z.object({v: TYPE}), options)` returned in
that version of Zod, a value of the type, and mostly one that the grammar must keep out.
"""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from sdcpd.api_errors import ApiError
from tests.support.schema_judge import Judge
from tests.support.tiny_gguf import write_gguf

ZOD_LINES = Path(__file__).with_name("zod_schemas.jsonl").read_text("utf-8").splitlines()
# The keywords that no grammar enforces, by type.
ZOD_LOSSES = {
    r"z.string().regex(/\bcat\b/)": "pattern",
    "z.hostname()": "pattern",
    "z.emoji()": "pattern",
    "z.iso.duration()": "pattern",
    "z.float32()": "minimum",
}
AN_ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue (dark)"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    name: str
    parts: list["Tree"] = []


class Open(pydantic.BaseModel, extra="allow"):
    name: str


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
# A type, a value of it, and one that the grammar must keep out.
ENFORCED = [
    (int | None, None, "1"),
    (Annotated[float, Field(gt=0, le=1)], 0.5, 0),
    (decimal.Decimal, 4.5, None),
    (uuid.UUID, AN_ID, "1"),
    (datetime.datetime, "2024-02-29T12:30:00Z", "2024"),
    (datetime.timedelta, "P1DT2H", "soon"),
    (ipaddress.IPv4Address, "10.0.0.1", "10"),
    (pydantic.HttpUrl, "https://example.com/a", "a b"),
    (Literal[1, "a"], "a", 2),
    (tuple[int, Dog], [1, {}], [1, {"lives": 1}]),
    (
        Tree,
        {"name": "a", "parts": [{"name": "b"}]},
        {"name": "a", "parts": [{"name": "b", "c": 1}]},
    ),
    (Open, {"name": "a", "age": 1}, {"age": 1}),
    (Cat | Dog, {"lives": 1}, {"kind": "dog", "lives": 1}),
    (Pet, {"kind": "cat", "lives": 1}, {"lives": 1}),
    (list[Pet] | None, [{"kind": "dog"}], [{"kind": "dog", "lives": 1}]),
    (dict[str, Any], {"k": {"m": [1]}}, []),
    (dict[str, Dog], {"k": {}, "m": {}}, {"k": {"lives": 1}}),
    (dict[Colour, int], {"blue (dark)": 1, "red": 2}, {"green": 1}),
    (dict[Size, Dog], {"2": {}}, {"3": {}}),
    (dict[Literal["a"], int], {"a": 1}, {"b": 1}),
    (dict[uuid.UUID, int], {AN_ID: 1}, {"k": 1}),
    (dict[datetime.date, int], {"2024-01-31": 1}, {"2024-04-31": 1}),
    (dict[datetime.datetime, int], {"2024-01-31T12:30:00Z": 1}, {"2024-01-31": 1}),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
    (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}, {"y": 1}),
]
# Likewise, and the keyword that is lost.
LOOSENED = [
    (set[Colour], ["red"], ["green"], "uniqueItems"),
    (frozenset[int], [1, 2], ["1"], "uniqueItems"),
    (Annotated[str, Field(pattern=r"\bcat\b", max_length=5)], "a cat", "a long cat", "pattern"),
    (
        dict[Annotated[str, Field(pattern="^x", max_length=2)], int],
        {"xy": 1},
        {"y": 1},
        "propertyNames",
    ),
]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(write_gguf(tmp_path_factory.mktemp("schemas") / "tiny.gguf"))


def check(judge, schema, good, bad, lost_keyword=None):
    """`bad` is a list of values. Only a schema that loses a keyword may fail to be strict."""
    for grammar_for in (judge.answer, judge.arguments):
        if lost_keyword:
            with pytest.raises(ApiError, match=f"`{lost_keyword}` of the member 'v': \\w"):
                grammar_for(schema, is_strict=True)
        grammar = grammar_for(schema, is_strict=not lost_keyword)
        assert judge.accepts(grammar, {"v": good})
        assert not judge.accepts(grammar, {"v": good, "made_up": 1})
        assert not any(judge.accepts(grammar, {"v": value}) for value in bad)


@pytest.mark.parametrize("case", [*ENFORCED, *LOOSENED], ids=lambda case: str(case[0])[:60])
def test_pydantic(judge, case):
    kind, good, bad, *lost = case
    model = pydantic.create_model("Answer", v=(kind, ...))
    model.model_validate_json(json.dumps({"v": good}))
    check(judge, model.model_json_schema(), good, [bad], *lost)


def test_pydantic_reads_whatever_the_grammar_permits_of_a_union_and_a_map(judge):
    model = pydantic.create_model("Answer", pet=(Pet, ...), sizes=(dict[Colour, Size], ...))
    grammar, randomness = judge.answer(model.model_json_schema()), random.Random(0)
    answers = [model.model_validate_json(judge.sample(grammar, randomness)) for _ in range(20)]
    assert {answer.pet.kind for answer in answers} == {"cat", "dog"}
    assert any(answer.sizes for answer in answers)


@pytest.mark.parametrize("case", list(map(json.loads, ZOD_LINES)), ids=lambda case: case["type"])
def test_zod(judge, case):
    bad = [case["bad"]] if "bad" in case else []
    lost_keyword = ZOD_LOSSES.get(case["type"])
    # For input Zod leaves the objects open, so that a value could fit both.
    if case["type"].startswith("z.xor") and case["options"]["io"] == "input":
        lost_keyword = "oneOf"
    check(judge, case["schema"], case["good"], bad, lost_keyword)
