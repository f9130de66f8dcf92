"""Takes out of a normalised schema the keywords that cannot be enforced, and no others."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import (
    Schema,
    definition_name,
    split,
    standalone,
    with_parts,
)

# Each trial compiles a grammar. Whatever has not passed one by the last counts as unenforceable.
MAX_TRIALS = 500
_LISTS = ("properties", "patternProperties")
# Keywords are tried in this order, and a later one gives way where two conflict.
_MOST_NEEDED = ("type", *_LISTS, "required", "prefixItems", "items", "additionalProperties")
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
        body, definitions = split(schema)
        self._paths = _paths_in(body, definitions)
        # Definitions may refer to one another, so each is tried with the others permitting all.
        self._definitions = {name: {} for name in definitions}
        mended = {name: self._loosen(part) for name, part in definitions.items()}
        self._definitions = mended
        self._trials.clear()
        return standalone(self._loosen(body, is_outermost=True), mended)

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
            kept = next((trial for trial in trials if not self._obstacle(trial)), kept)
            if keyword not in kept and trials:
                self.losses.append(Loss(keyword, path, self._obstacle(trials[0]), is_outermost))
        return kept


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
