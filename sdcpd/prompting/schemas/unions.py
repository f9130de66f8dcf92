"""Rewrites `oneOf` as `anyOf` where no value could fit two branches, so that both mean the same.

A grammar can express only `anyOf`. llguidance makes this change itself, but misses the tagged
unions that Pydantic writes with references, and those whose tag is also listed beside the `oneOf`.
"""

from dataclasses import dataclass
from itertools import combinations, product

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import Schema, split, with_parts
from sdcpd.prompting.schemas.signatures import Signature, signatures_of, types_of

# Every pair of branches is compared.
MAX_BRANCHES = 128


@dataclass(frozen=True)
class _Branch:
    types: frozenset[str]
    signatures: list[Signature]

    def excludes(self, other: "_Branch") -> bool:
        shared = self.types & other.types
        if shared != {"object"}:
            return not shared
        return all(tags_differ(*pair) for pair in product(self.signatures, other.signatures))


def tags_differ(one: Signature, other: Signature) -> bool:
    """Says whether a member's listed values keep every object from fitting both."""
    for name in one.required | other.required:
        ours, theirs = _values(one.members.get(name)), _values(other.members.get(name))
        if ours is not None and theirs is not None and not any(value in theirs for value in ours):
            return True
    return False


def _values(schema: Schema) -> list[object] | None:
    """Returns a list that holds every value that fits, if the schema has one."""
    if not isinstance(schema, dict):
        return None
    if "const" in schema:
        return [schema["const"]]
    if isinstance(schema.get("enum"), list):
        return list(schema["enum"])
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    lists = [values for values in map(_values, parts) if values is not None]
    return min(lists, key=len, default=None)


def with_plain_unions(schema: Json) -> Json:
    """Returns a normalised schema with `anyOf` for each `oneOf` whose branches cannot overlap."""
    definitions = split(schema)[1]

    def rewritten(part: Schema) -> Schema:
        if not isinstance(part, dict):
            return part
        part = with_parts(part, rewritten)
        choices = part.get("oneOf")
        if not isinstance(choices, list) or len(choices) > MAX_BRANCHES or "anyOf" in part:
            return part
        around = {keyword: value for keyword, value in part.items() if keyword != "oneOf"}
        wholes = [{"allOf": [around, choice], "$defs": definitions} for choice in choices]
        branches = [_Branch(types_of(w), signatures_of(split(w)[0], definitions)) for w in wholes]
        if all(one.excludes(other) for one, other in combinations(branches, 2)):
            return {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}
        return part

    plain: Json = rewritten(schema)
    return plain
