"""Predicts the next token from what followed the longest earlier match of the text's end."""

from collections.abc import Iterable
from dataclasses import dataclass

MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 16)


@dataclass(frozen=True)
class Match:
    token: int
    # An index into MATCH_LENGTHS.
    strength: int


def as_text(tokens: Iterable[int]) -> str:
    """One character a token, so that `str.rfind` does the searching and no index is needed."""
    return "".join(chr(token % 0x110000) for token in tokens)


def look_up(text: str) -> Match | None:
    match, end = None, len(text) - 1
    for strength, length in enumerate(MATCH_LENGTHS):
        start = text.rfind(text[-length:], 0, end) if length < len(text) else -1
        if start < 0:
            break
        # A longer match ends where a shorter one does, so none lies beyond this one.
        end = start + length
        match = Match(ord(text[end]), strength)
    return match
