"""Takes out of a normalised schema the keywords that cannot be enforced, and no others."""

import json
from collections.abc import Callable, Iterator

from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.normalising import Schema, split, standalone, with_parts

# Each trial compiles a grammar. Whatever has not passed one by the last counts as unenforceable.
MAX_TRIALS = 500
# Keywords are tried in this order, and a later one gives way where two conflict.
_MOST_NEEDED = ("type", "properties", "required", "items", "additionalProperties")


class Loosener:
    """Searches down from the top of one schema, into just those parts that fail a trial."""

    def __init__(self, is_enforceable: Callable[[Json], bool]) -> None:
        self.changed_keywords: set[str] = set()
        self._is_enforceable = is_enforceable
        self._definitions: Json = {}
        self._trials: dict[str, bool] = {}

    def loosened(self, schema: Json) -> Json:
        body, definitions = split(schema)
        # Definitions may refer to one another, so each is tried with the others permitting all.
        self._definitions = {name: {} for name in definitions}
        mended = {name: self._loosen(part) for name, part in definitions.items()}
        self._definitions = mended
        self._trials.clear()
        return standalone(self._loosen(body), mended)

    def _passes(self, part: Schema) -> bool:
        key = json.dumps(part)
        if key not in self._trials and len(self._trials) < MAX_TRIALS:
            self._trials[key] = self._is_enforceable(standalone(part, self._definitions))
        return self._trials.get(key, False)

    def _loosen(self, part: Schema) -> Schema:
        if isinstance(part, bool) or part == {"allOf": [False]}:
            return part
        if not isinstance(part, dict):
            return {}
        if self._passes(part):
            return part
        part = with_parts(part, self._loosen)
        if self._passes(part):
            return part
        kept: Json = {}
        for keyword in sorted(part, key=_rank):
            trials = _with_keyword(kept, keyword, part[keyword])
            kept = next(filter(self._passes, trials), kept)
            if keyword not in kept:
                self.changed_keywords.add(keyword)
        return kept


def _rank(keyword: str) -> int:
    return _MOST_NEEDED.index(keyword) if keyword in _MOST_NEEDED else len(_MOST_NEEDED)


def _with_keyword(kept: Json, keyword: str, value: object) -> Iterator[Json]:
    """Yields `kept` with the keyword itself, and then with its nearest weaker relative."""
    if keyword == "additionalProperties" and "properties" not in kept:
        return  # alone, it would forbid the members that `properties` had listed
    yield kept | {keyword: value}
    if keyword == "oneOf" and "anyOf" not in kept:
        yield kept | {"anyOf": value}
