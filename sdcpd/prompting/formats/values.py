"""What a schema allows of one value, for formats that do not spell their values in JSON."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sdcpd.prompting.formats.lark import ANY_TEXT, LarkWriter, one_of, times
from sdcpd.prompting.request import Json, write_json
from sdcpd.prompting.schemas.normalising import split, standalone
from sdcpd.prompting.schemas.rules import any_order
from sdcpd.prompting.schemas.signatures import Signature, types_of, unbranched, ways_to_fit

# Templates are written in Jinja, so many of them print these values as Python does.
JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
MAX_ALTERNATIVES = 1024
# How many references and branches are followed, in all, for one value.
MAX_STEPS = 4096

_LARK_ESCAPES = {"/": r"\/", "\n": r"\n"}
# An escape, a class of characters, or any one character.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^]\\])*]|.", re.DOTALL)


@dataclass(frozen=True)
class Alternative:
    """One way for a value to fit a schema: by fitting all of `parts`, none of which branches."""

    parts: list[Json]
    definitions: Json

    def schema(self, *further: Json) -> Json:
        """Returns a schema that stands alone, for the values that also fit `further`."""
        parts = [part for part in (*self.parts, *further) if part]
        return standalone({"allOf": parts} if parts else {}, self.definitions)

    def narrowed_to(self, kind: str) -> Json:
        """Returns a schema that stands alone, for the values of one type."""
        parts = [part for part in self.parts if part]
        if len(parts) > 1:
            return self.schema({"type": kind})
        return standalone(dict(*parts, type=kind), self.definitions)

    @property
    def types(self) -> frozenset[str]:
        """The JSON types that the value may have, without "integer" where any number will do."""
        types = types_of(self.schema())
        return types - {"integer"} if "number" in types else types

    def stated(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def choices(self) -> list[Any] | None:
        """The values that `enum` and `const` leave. None if there is neither."""
        lists = [*self.stated("enum"), *([value] for value in self.stated("const"))]
        if not lists:
            return None
        types = types_of(self.schema())
        common = (value for value in lists[0] if all(value in other for other in lists[1:]))
        return [value for value in common if types_of({"const": value}) & types]

    def bounds(self, of: str) -> tuple[int, int | None]:
        """Returns the least and the most `Length` or `Items`."""
        least = max(map(int, self.stated(f"min{of}")), default=0)
        return least, min(map(int, self.stated(f"max{of}")), default=None)


def alternatives_of(lark: LarkWriter, schema: Json) -> list[Alternative]:
    """Returns the ways to fit a schema that stands alone."""
    body, definitions = split(schema)
    ways = ways_to_fit(body, definitions, unbranched, operator.add, MAX_ALTERNATIVES, MAX_STEPS)
    if ways is None:
        lark.omissions.append("a value has too many branches")
        ways = [[]]
    return [Alternative(parts, definitions) for parts in ways]


def raw_string(lark: LarkWriter, alternative: Alternative) -> str:
    """Returns a terminal expression for a string that is written without quotes or escapes."""
    demands = [*_pattern_terminals(lark, alternative)]
    if (bounds := alternative.bounds("Length")) != (0, None):
        demands.append(f"/(?s:.){times(*bounds)}/")
    return " & ".join(demands) or ANY_TEXT


def _pattern_terminals(lark: LarkWriter, alternative: Alternative) -> Iterator[str]:
    for pattern in alternative.stated("pattern"):
        terminal = f"/{'|'.join(map(_matching_whole_text, _branches_of(pattern)))}/"
        if lark.is_valid_terminal(terminal):
            yield terminal
        else:
            lark.omissions.append("a `pattern`")


def _branches_of(pattern: str) -> list[list[str]]:
    """Splits a pattern into its outermost alternatives, since an anchor belongs to just one."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _matching_whole_text(parts: list[str]) -> str:
    """Makes a pattern, which may match anywhere, match a whole text as a terminal must."""
    has_start, has_end = parts[:1] == ["^"], parts[-1:] == ["$"]
    inner = "".join(parts[has_start : len(parts) - has_end])
    inner = re.sub(r"\\.|[/\n]", lambda match: _LARK_ESCAPES.get(match[0], match[0]), inner)
    return f"{'' if has_start else '(?s:.*)'}(?:{inner}){'' if has_end else '(?s:.*)'}"


def members_rule(
    lark: LarkWriter,
    signature: Signature,
    member: Callable[[str, Json], str],
    *,
    separator: str,
    key_spellings: Callable[[str], list[str]],
    other_key: str,
    may_be_empty: bool = True,
) -> str:
    """Returns an expression for an object's members, in any order.

    `member` makes the expression for one, out of that for its key and its value's schema.
    `other_key` is a terminal expression for the keys that the signature does not list.
    """
    if not signature.is_exact:
        lark.omissions.append("what it says of an object besides its members")
    keys = {key: one_of(map(write_json, key_spellings(key))) for key in signature.members}
    members = [
        (member(keys[key], schema), key in signature.required)
        for key, schema in signature.members.items()
    ]
    other = None
    if signature.others is not None:
        unlisted = f" & ~{one_of(keys.values())}" if keys else ""
        other = member(lark.terminal(f"({other_key}){unlisted}"), signature.others)
    name = lark.new_name()
    lark.add(*any_order(name, members, lark.mark(separator), other, may_be_empty=may_be_empty))
    return name
