"""From token bytes to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.has_stopped = False
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, piece: bytes, is_last: bool = False) -> str:
        """Returns the text that can no longer turn out to be the start of a stop string."""
        if self.has_stopped:
            return ""
        text = self._held + self._decoder.decode(piece, is_last)
        if starts := [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(starts)]
        safe = len(text) if is_last else self._start_of_partial_match(text)
        self._held = text[safe:]
        return text[:safe]

    def _start_of_partial_match(self, text: str) -> int:
        for start in range(len(text) if self._stop_strings else 0):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)
