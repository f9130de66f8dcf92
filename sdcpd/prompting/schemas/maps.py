"""Rewrites `propertyNames`, which llguidance lacks, as the members or the pattern that it permits.

Pydantic and Zod write that keyword for a map whose keys have a type, such as an enum or a date.
"""

import operator
import re

from sdcpd.prompting.request import Json, write_json
from sdcpd.prompting.schemas.normalising import Schema, split, with_parts
from sdcpd.prompting.schemas.signatures import unbranched, ways_to_fit

# The keys' schema may have this many branches, and is followed for this many steps.
MAX_WAYS = 256
MAX_STEPS = 1000

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMAT_PATTERNS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}


def with_plain_maps(schema: Json, max_listed: int) -> Json:
    """Returns a normalised schema without each `propertyNames` that can be said in other words.

    A list of at most `max_listed` keys becomes `properties`, and a longer one a pattern. Rules that
    keep listed members in order need the pattern, or a model could not go back for an earlier key.
    """
    definitions = split(schema)[1]

    def rewritten(part: Schema) -> Schema:
        if not isinstance(part, dict):
            return part
        part = with_parts(part, rewritten)
        if "propertyNames" not in part or part.keys() & {"properties", "patternProperties"}:
            return part
        ways = ways_to_fit(
            part["propertyNames"], definitions, unbranched, operator.add, MAX_WAYS, MAX_STEPS
        )
        demands = [[each for each in way if each] or [{}] for way in ways or ()]
        if not demands or any(len(way) > 1 for way in demands):
            return part
        return _plain_map(part, [way[0] for way in demands], max_listed) or part

    plain: Json = rewritten(schema)
    return plain


def _plain_map(part: Json, key_branches: list[Json], max_listed: int) -> Json | None:
    values = part.get("additionalProperties", {})
    plain = {key: part[key] for key in part if key != "propertyNames"}
    plain["additionalProperties"] = False
    listed = [_listed_keys(branch) for branch in key_branches]
    if not all(listed):
        patterns = [_key_pattern(branch) for branch in key_branches]
        if not all(patterns):
            return None
        return plain | {"patternProperties": {"|".join(patterns): values}}
    keys = list(dict.fromkeys(key for some in listed for key in some))
    if len(keys) <= max_listed or "required" in part:
        return plain | {"properties": dict.fromkeys(keys, values)}
    # A pattern lets a key come twice, so the bound keeps a model from going round for ever.
    bound = {"maxProperties": len(keys)}
    return bound | plain | {"patternProperties": {_pattern_for(keys): values}}


def _listed_keys(branch: Json) -> list[str]:
    """Returns the keys of an `enum` or a `const`. Pydantic lists a numeric key as a number."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list) or len(branch.keys() - {"type"}) > 1:
        return []
    return [value if isinstance(value, str) else write_json(value) for value in values]


def _pattern_for(keys: list[str]) -> str:
    escaped = (re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", key) for key in keys)
    return f"^({'|'.join(escaped)})$"


def _key_pattern(branch: Json) -> str:
    """Returns one pattern that says all that `branch` does of a key, or "" if there is none."""
    if keys := _listed_keys(branch):
        return _pattern_for(keys)
    keywords = branch.keys() - {"type"}
    if branch.get("type", "string") != "string":
        return ""
    # Zod names a format beside the pattern that spells it out.
    if keywords - {"format"} == {"pattern"}:
        return str(branch["pattern"])
    if keywords == {"format"}:
        return _FORMAT_PATTERNS.get(branch["format"], "")
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}$"
    return ""
