"""Predicts the next token from what followed the longest earlier match of the text's end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
# The strength of a token that a grammar forces.
FORCED = len(MATCH_LENGTHS)
MAX_SCOPES = 64
MAX_REMEMBERED_TOKENS = 32_768  # for each scope
_NUM_CHARACTERS = 0x10FFFF
_BOUNDARY = chr(_NUM_CHARACTERS)


class Place(Enum):
    """Where a match lies. Each place deserves a trust of its own."""

    # In the session's text, which any draft model sees too.
    SHOWN = auto()
    # In the part of it that the draft model's excerpt leaves out.
    SKIPPED = auto()
    # In the prediction or an earlier output.
    ELSEWHERE = auto()


@dataclass(frozen=True)
class Match:
    token: int
    # An index into MATCH_LENGTHS, or FORCED.
    strength: int
    place: Place = Place.SHOWN


def as_text(tokens: Iterable[int]) -> str:
    """Spells each token as one character, so that `str.rfind` can search without an index."""
    return "".join([chr(token % _NUM_CHARACTERS) for token in tokens])


def as_passage(prompt: Sequence[int], output: Sequence[int]) -> str:
    """Puts an output behind the end of its prompt, so that even its first token can be found."""
    return as_text([*prompt[-MATCH_LENGTHS[-1] :], *output]) + _BOUNDARY if output else ""


class Lookup:
    """One session's text, behind `passages` from elsewhere that lookup may use too."""

    def __init__(self, tokens: Iterable[int], passages: str = "") -> None:
        # The positions in the session's text that the draft model does not see.
        self.skipped = range(0)
        self._whole = passages + as_text(tokens)
        self._text_start = len(passages)
        # By draft. A draft's matches are asked for again when its tokens have been committed.
        self._found: dict[tuple[int, ...], Match | None] = {}

    def extend(self, committed: Iterable[int]) -> None:
        self._whole += as_text(committed)
        self._found.clear()

    def after(self, draft: tuple[int, ...] = ()) -> Match | None:
        """Predicts the token after the text and `draft`. Of equal matches, the latest wins."""
        if draft not in self._found:
            self._found[draft] = self._search(self._whole + as_text(draft))
        return self._found[draft]

    def _search(self, whole: str) -> Match | None:
        found, end = None, len(whole) - 1
        for strength, length in enumerate(MATCH_LENGTHS):
            fits = length <= len(whole) - self._text_start
            start = whole.rfind(whole[-length:], 0, end) if fits else -1
            if start < 0:
                break
            # A longer match ends where a shorter one does, so none lies beyond this one.
            end = start + length
            if whole[end] != _BOUNDARY:
                found = (ord(whole[end]), strength, self._place_of(end - self._text_start))
        return Match(*found) if found else None

    def _place_of(self, position: int) -> Place:
        if position < 0:
            return Place.ELSEWHERE
        return Place.SKIPPED if position in self.skipped else Place.SHOWN


class EarlierOutputs:
    """The latest outputs of the scopes that were active last. Nothing passes between scopes."""

    def __init__(self) -> None:
        self._passages: dict[bytes, str] = {}

    def of(self, scope: bytes | None) -> str:
        return self._passages.get(scope or b"", "")

    def add(self, scope: bytes | None, passage: str) -> None:
        if scope is not None:
            earlier = self._passages.pop(scope, "")
            self._passages[scope] = (earlier + passage)[-MAX_REMEMBERED_TOKENS:]
        if len(self._passages) > MAX_SCOPES:
            del self._passages[next(iter(self._passages))]
