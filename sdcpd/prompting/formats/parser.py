"""Sorts the model's output into reasoning, text and tool calls as it arrives."""

import contextlib
from dataclasses import dataclass, field

from sdcpd.prompting.formats.base import AnswerForm, OutputFormat
from sdcpd.prompting.formats.stream import OutputEnded, OutputStream, Piece


@dataclass(frozen=True)
class OutputSpec:
    """All that it takes to parse one request's answers. It is small, and can be pickled."""

    format: OutputFormat
    form: AnswerForm
    # The special tokens in the format's marks, by spelling.
    mark_tokens: dict[str, int] = field(default_factory=dict)
    # The control tokens that the request's stop strings spell out.
    stop_markers: dict[str, int] = field(default_factory=dict)


class OutputParser:
    """Parses one answer. The pieces add up to the same, however the output is cut into tokens.

    Output that its grammar forbids gives odd pieces, but never an error. Text pieces are meant for
    a `StopFilter` with the same stop markers, which takes their stand-ins out.
    """

    def __init__(self, spec: OutputSpec) -> None:
        self._stream = OutputStream(spec.mark_tokens, spec.stop_markers)
        self._parsing = spec.format.parse(self._stream, spec.form)
        self._is_done = False

    def feed(self, token: int, data: bytes) -> list[Piece]:
        """Takes a token and the bytes that it prints, if any, and returns the new pieces."""
        if not self._is_done:
            self._stream.append(token, data)
        return self._resume()

    def finish(self) -> list[Piece]:
        """Ends the output, and returns what was held back in case it became a mark."""
        self._stream.end()
        return self._resume()

    def _resume(self) -> list[Piece]:
        self._is_done = True
        with contextlib.suppress(StopIteration, OutputEnded):
            next(self._parsing)
            self._is_done = False
        return self._stream.take_pieces()
