"""Finds marks in text that arrives in pieces, without letting any part of one through."""

from collections.abc import Sequence


def split_at_mark(text: str, marks: Sequence[str]) -> tuple[str, str | None, str]:
    """What comes before the first mark, that mark, and what follows it.

    If there is none, the last part is the end of `text` that may yet grow into one.
    """
    if found := [(start, mark) for mark in marks if (start := text.find(mark)) >= 0]:
        start, mark = min(found)
        return text[:start], mark, text[start + len(mark) :]
    longest = max(map(len, marks), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start], None, text[start:]
    return text, None, ""


class StopFilter:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stop_strings = stop_strings
        self._held = ""

    def feed(self, text: str) -> str:
        """Returns the text that can no longer turn out to be the start of a stop string."""
        if self.matched:
            return ""
        safe, self.matched, self._held = split_at_mark(self._held + text, self._stop_strings)
        return safe

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self.matched else held
