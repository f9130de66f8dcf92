"""Takes out of a normalised schema the keywords that cannot be enforced, and no others."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import (
    TYPES,
    Schema,
    definition_name,
    split,
    standalone,
    with_parts,
)
from sdcpd.prompting.schemas.signatures import BRANCHING_KEYWORDS

# Each trial compiles a grammar. Whatever has not passed one by the last counts as unenforceable.
MAX_TRIALS = 500
_LISTS = ("properties", "patternProperties")
# Keywords are tried in this order, and a later one gives way where two conflict.
_MOST_NEEDED = ("type", *_LISTS, "required", "prefixItems", "items", "additionalProperties")
_CONDITIONS = ("if", "then", "else")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_INEXPRESSIBLE = {"uniqueItems", "propertyNames", *_CONDITIONS, *_DEPENDENCIES}
_OF_THE_SAME_OBJECT = ("required", "allOf", "anyOf", "oneOf", *_CONDITIONS)
# A member's path is shown by this many of its last characters.
_MAX_PATH_LENGTH = 120


@dataclass(frozen=True)
class Loss:
    """A keyword that was taken out or weakened."""

    keyword: str
    # The names of the members that lead to it, with dots between. It may be empty.
    path: str
    reason: str
    # Whether it was a keyword of the whole schema, and not of a part.
    is_outermost: bool = False

    @property
    def what(self) -> str:
        return f"`{self.keyword}`" + (f" of the member {self.path!r}" if self.path else "")


class Loosener:
    """Searches down from the top of one schema, into just those parts that fail a trial."""

    def __init__(self, obstacle_in: Callable[[Json], str]) -> None:
        """`obstacle_in` says why a schema cannot be enforced, or returns "" if it can."""
        self.losses: list[Loss] = []
        self._obstacle_in = obstacle_in
        self._definitions: Json = {}
        self._paths: dict[int, str] = {}
        self._trials: dict[str, str] = {}

    def loosened(self, schema: Json) -> Json:
        self._paths = _paths_in(*split(schema))
        body, definitions = split(self._expressible(schema))
        self._paths = _paths_in(body, definitions)
        # Definitions may refer to one another, so each is tried with the others permitting all.
        self._definitions = {name: {} for name in definitions}
        mended = {name: self._loosen(part) for name, part in definitions.items()}
        self._definitions = mended
        self._trials.clear()
        return standalone(self._loosen(body, is_outermost=True), mended)

    def _expressible(self, schema: Json) -> Json:
        """Takes out, without a trial, the keywords that no grammar expresses."""
        definitions = split(schema)[1]

        def stripped(part: Schema) -> Schema:
            if not isinstance(part, dict):
                return part
            lost = [keyword for keyword in part if keyword in _INEXPRESSIBLE]
            path = self._paths.get(id(part), "")
            self.losses += [Loss(keyword, path, "a grammar cannot express it") for keyword in lost]
            kept = with_parts({key: part[key] for key in part if key not in lost}, stripped)
            # The members that a lost condition names stay permitted when the object is closed.
            names = _conditional_members(part, definitions)
            members = kept.get("properties", {})
            if names and isinstance(members, dict) and "additionalProperties" not in kept:
                kept["properties"] = members | {name: {} for name in names if name not in members}
            return kept

        expressible: Json = stripped(schema)
        return expressible

    def _obstacle(self, part: Schema) -> str:
        key = json.dumps(part)
        if key not in self._trials and len(self._trials) < MAX_TRIALS:
            self._trials[key] = self._obstacle_in(standalone(part, self._definitions))
        return self._trials.get(key, f"the schema needs more than {MAX_TRIALS} trials")

    def _loosen(self, part: Schema, is_outermost: bool = False) -> Schema:
        if isinstance(part, bool) or part == {"allOf": [False]}:
            return part
        if not isinstance(part, dict):
            return {}
        if not self._obstacle(part):
            return part
        path = self._paths.get(id(part), "")
        part = with_parts(part, self._loosen)
        if not self._obstacle(part):
            return part
        kept: Json = {}
        for keyword in sorted(part, key=_rank):
            trials = list(_with_keyword(kept, keyword, part))
            if keyword == "type" and isinstance(part["type"], str) and part["type"] in TYPES:
                kept = trials[0]
            else:
                kept = self._first_enforceable(trials, kept)
            if keyword not in kept and trials:
                self.losses.append(Loss(keyword, path, self._obstacle(trials[0]), is_outermost))
        if "additionalProperties" in kept or not (others := _schemas_of_others(part, kept)):
            return kept
        narrowed = kept | {
            "additionalProperties": others[0] if len(others) == 1 else {"anyOf": others}
        }
        return self._first_enforceable([narrowed], kept | {"additionalProperties": True})

    def _first_enforceable(self, trials: list[Json], otherwise: Json) -> Json:
        return next((trial for trial in trials if not self._obstacle(trial)), otherwise)


def _schemas_of_others(whole: Json, kept: Json) -> list[Schema]:
    """Returns the schemas of the members that `whole` permitted, and `kept` no longer lists."""
    lost = whole.keys() - kept.keys() - ({"oneOf"} if "anyOf" in kept else set())
    if lost & {"properties", "$dynamicRef", "$recursiveRef", *BRANCHING_KEYWORDS}:
        return [True]
    if "patternProperties" not in lost or not isinstance(whole["patternProperties"], dict):
        return []
    schemas = [*whole["patternProperties"].values(), whole.get("additionalProperties", False)]
    return [schema for schema in schemas if schema is not False]


def _conditional_members(part: Json, definitions: Json) -> list[str]:
    """Returns the names of the members that the conditions in `part` speak of."""
    names: list[str] = []
    waiting = deque(part.get(keyword) for keyword in _CONDITIONS)
    for keyword in _DEPENDENCIES:
        if isinstance(by_member := part.get(keyword), dict):
            names += by_member
            waiting += by_member.values()
    followed = set()
    while waiting:
        each = waiting.popleft()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, str):
            names.append(each)
        elif isinstance(each, dict) and id(each) not in followed:
            followed.add(id(each))
            names += each["properties"] if isinstance(each.get("properties"), dict) else ()
            waiting += [each.get(keyword) for keyword in _OF_THE_SAME_OBJECT]
            waiting.append(definitions.get(definition_name(each) or ""))
    return list(dict.fromkeys(names))


def _paths_in(body: Json, definitions: Json) -> dict[int, str]:
    """Returns the path of each part, by its `id`. A definition has that of its first use."""
    paths: dict[int, str] = {}
    waiting: deque[tuple[Schema, str]] = deque([(body, "")])
    while waiting:
        part, path = waiting.popleft()
        if not isinstance(part, dict) or id(part) in paths:
            continue
        paths[id(part)] = path
        if isinstance(members := part.get("properties"), dict):
            for name, member in members.items():
                waiting.append((member, (f"{path}.{name}" if path else name)[-_MAX_PATH_LENGTH:]))
        others = [definitions.get(definition_name(part) or "")]
        with_parts(part, others.append)
        waiting += ((other, path) for other in others)
    return paths


def _rank(keyword: str) -> int:
    return _MOST_NEEDED.index(keyword) if keyword in _MOST_NEEDED else len(_MOST_NEEDED)


def _with_keyword(kept: Json, keyword: str, whole: Json) -> Iterator[Json]:
    """Yields `kept` with one keyword of `whole`, and then with its nearest weaker relative."""
    if keyword == "additionalProperties" and any(k in whole and k not in kept for k in _LISTS):
        return  # it would hold for the members that the lost keyword had listed
    value = whole[keyword]
    yield kept | {keyword: value}
    if keyword == "oneOf" and "anyOf" not in kept:
        yield kept | {"anyOf": value}
