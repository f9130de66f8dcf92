"""Closes a schema's objects to the members that it does not ask for.

The standard permits unlisted members unless a schema forbids them, and Pydantic and Zod seldom do.
A model would then put the data under names of its own, which the client throws away in silence.
"""

import json
import operator
from collections.abc import Iterator

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import (
    DEFINITIONS,
    Schema,
    definition_name,
    split,
    standalone,
    with_parts,
)
from sdcpd.prompting.schemas.signatures import (
    BRANCHING_KEYWORDS,
    signatures_of,
    unbranched,
    ways_to_fit,
)
from sdcpd.prompting.schemas.unions import tags_differ

# Branches beside other keywords are multiplied out. A value with more of them is left open.
MAX_WAYS = 256
MAX_STEPS = 4096
# So are the values that come after this many ways in one schema.
MAX_WAYS_IN_ALL = 4096
# Merged parts are written in place to this depth, and below it as definitions.
MAX_MERGED_DEPTH = 12

_MEMBER_KEYWORDS = {"properties", "required", "additionalProperties"}
_ITEM_KEYWORDS = {"items", "prefixItems"}
# Beside one of these, the listed members may not be all that an object needs.
_ASK_FOR_MORE = {"const", "enum", "minProperties"}
_STRUCTURE = _MEMBER_KEYWORDS | _ITEM_KEYWORDS | _ASK_FOR_MORE | {"patternProperties"}


def closed(schema: Json) -> Json:
    """Returns a normalised schema whose objects, if they list members, may have no others.

    The schema must be enforceable, so that the branches of each `oneOf` are known to be disjoint.
    """
    return _Closer(schema).result()


class _Closer:
    """Closes each value where all that is said of it is known.

    Two parts of an `allOf` cannot be closed apart, since each would forbid the other's members. So
    the definitions stay as they are for such uses, and get closed copies for the others.
    """

    def __init__(self, schema: Json) -> None:
        self._body, self._open = split(schema)
        self._names: dict[str, str] = {}
        # The definitions still to be closed. Each is a list of parts that a value must all fit.
        self._waiting: list[tuple[str, list[Schema]]] = []
        self._being_merged: list[list[Json]] = []
        self._num_ways = 0

    def result(self) -> Json:
        body, definitions = self._close(self._body), dict(self._open)
        while self._waiting:
            name, parts = self._waiting.pop()
            definitions[name] = self._close(parts[0]) if len(parts) == 1 else self._merged(parts)
        return standalone(body, definitions)

    def _reference_to(self, parts: list[Schema]) -> Json:
        """Returns a reference to the closed form of `parts`, which may thus refer to itself."""
        key = json.dumps(parts)
        if key not in self._names:
            self._names[key] = f"c{len(self._names)}"
            self._waiting.append((self._names[key], parts))
        return {"$ref": DEFINITIONS + self._names[key]}

    def _close(self, part: Schema) -> Schema:
        if not isinstance(part, dict):
            return part
        branchings = part.keys() & BRANCHING_KEYWORDS
        if not branchings:
            return _without_unlisted_members(with_parts(part, self._close))
        if len(branchings) > 1 or len(part.get("allOf", ())) > 1 or part.keys() & _STRUCTURE:
            return self._multiplied_out(part)
        if "$ref" in part:
            target = self._open.get(definition_name(part) or "")
            return part if target is None else part | self._reference_to([target])
        inside = with_parts(part, self._close)
        return {"anyOf" if key == "oneOf" else key: value for key, value in inside.items()}

    def _multiplied_out(self, part: Json) -> Schema:
        if self._num_ways > MAX_WAYS_IN_ALL:
            return part
        ways = ways_to_fit(part, self._open, unbranched, operator.add, MAX_WAYS, MAX_STEPS)
        if not ways or not any(each.keys() & _STRUCTURE for way in ways for each in way):
            return part
        self._num_ways += len(ways)
        branches = [self._closed_way(_distinct(way)) for way in self._sharing_members(ways)]
        return {"anyOf": branches} if len(branches) > 1 else branches[0]

    def _sharing_members(self, ways: list[list[Json]]) -> Iterator[list[Json]]:
        """Lets each way have the members of those that an object could fit at the same time."""
        signatures = [signatures_of({"allOf": way}, {})[0] for way in ways]
        for way, own in zip(ways, signatures, strict=True):
            shared = {
                name: member
                for other in signatures
                if own.others is None and not tags_differ(own, other)
                for name, member in other.members.items()
                if name not in own.members
            }
            yield [*way, {"properties": shared}] if shared else way

    def _closed_way(self, parts: list[Json]) -> Json:
        # llguidance passes over a branch that no value fits, but refuses such a definition.
        if parts in self._being_merged or len(self._being_merged) >= MAX_MERGED_DEPTH:
            return self._reference_to(parts)
        self._being_merged.append(parts)
        merged = self._merged(parts)
        self._being_merged.pop()
        return merged

    def _merged(self, parts: list[Json]) -> Json:
        """Returns one closed schema for the values that fit all of `parts`, which do not branch."""
        keywords = {keyword for part in parts for keyword in part}
        if keywords & {"const", "enum", "patternProperties"}:
            return {"allOf": parts}
        rest = [{key: part[key] for key in part if key not in _MEMBER_KEYWORDS} for part in parts]
        members: Json = {}
        if keywords & _MEMBER_KEYWORDS:
            objects = [
                {key: part[key] for key in part if key in _MEMBER_KEYWORDS} for part in parts
            ]
            (signature,) = signatures_of({"allOf": objects}, {})
            if not signature.is_exact:
                return {"allOf": parts}
            members = {"properties": signature.members, "required": sorted(signature.required)}
            if signature.others is not None or "additionalProperties" in keywords:
                members["additionalProperties"] = signature.others is not None and signature.others
        least = max(map(_least_members, parts))
        members = self._close(members | {"minProperties": least} if least else members)
        if sum(bool(part.keys() & _ITEM_KEYWORDS) for part in rest) == 1:
            rest = [with_parts(part, self._close) for part in rest]
        rest = _distinct(rest)
        return {"allOf": rest} | members if len(rest) > 1 else dict(*rest, **members)


def _distinct(parts: list[Json]) -> list[Json]:
    """Returns the parts that say something, each once, or else one that says nothing."""
    return list({json.dumps(part): part for part in parts if part}.values()) or [{}]


def _least_members(part: Json) -> int:
    least = part.get("minProperties")
    return least if isinstance(least, int) else 0


def _without_unlisted_members(part: Json) -> Json:
    lists_members = "properties" in part or "patternProperties" in part
    if not lists_members or part.keys() & {"additionalProperties", "const", "enum"}:
        return part
    members, required = part.get("properties", {}), part.get("required", [])
    # llguidance does not check these keywords where the type rules out an object.
    if not isinstance(members, dict) or not isinstance(required, list):
        return part
    unlisted: Json = {str(name): {} for name in required if str(name) not in members}
    if len(members) + len(unlisted) < _least_members(part) and "patternProperties" not in part:
        return part
    # An empty list is how many clients write an object whose members are free, such as headers.
    is_free = not (members or unlisted or "patternProperties" in part)
    return part | {"properties": members | unlisted, "additionalProperties": is_free}
