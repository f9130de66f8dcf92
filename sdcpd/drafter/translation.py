"""Carries text between the target's tokens and those of a draft model with another vocabulary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sdcpd.engine.text.byte_tokenizer import ByteTokenizer

# Later text can change how the end of a text is split, so this many tokens stay open to that.
OPEN_TOKENS = 6


class Transcript:
    """The committed text in the draft model's tokens. Extending it costs the same at any length.

    `settled` only ever grows, and `open_text` is what follows it.
    """

    def __init__(self, target: ByteTokenizer, own: ByteTokenizer) -> None:
        self._target = target
        self._own = own
        self.settled: list[int] = [] if own.bos is None else [own.bos]
        self.open_text = b""

    def extend(self, target_tokens: Iterable[int]) -> None:
        pieces = [self.open_text]
        for token in target_tokens:
            if piece := self._target.piece(token):
                pieces.append(piece)
            elif (control := self._own_control(token)) is not None:
                self.settled += [*self._own.encode(b"".join(pieces)), control]
                pieces = []
            elif token != self._target.bos:
                # A small model makes more of a role's marker spelled out than of none at all.
                pieces.append(self._target.control_spellings.get(token, "").encode())
        tokens = self._own.encode(b"".join(pieces))
        self.settled += tokens[:-OPEN_TOKENS]
        self.open_text = self._own.decode(tokens[-OPEN_TOKENS:])

    def _own_control(self, token: int) -> int | None:
        if token == self._target.bos:
            return None
        same = self._own.controls.get(self._target.control_spellings.get(token, ""))
        return self._own.eos if same is None and token in self._target.end_tokens else same


@dataclass
class Candidates:
    """Target tokens for one position. Each has a weight, and the tokens that come with it."""

    weights: dict[int, float] = field(default_factory=dict)
    # Starting with the token itself, as the likeliest text that gave it is split.
    runs: dict[int, Sequence[int]] = field(default_factory=dict)
    total: float = 0.0

    def add(self, run: Sequence[int], weight: float) -> None:
        """Adds a text's weight to its first token. The likeliest text must be added first."""
        self.weights[run[0]] = self.weights.get(run[0], 0.0) + weight
        self.runs.setdefault(run[0], run)
        self.total += weight


def split_after(target: ByteTokenizer, last: int, text: bytes) -> tuple[Sequence[int], bool]:
    """Encodes `text` after the target's token `last`, and says if the result replaces `last`.

    A draft model may write a full stop and two line breaks as three tokens, and 2024 as four, where
    the target has one token for the first and two for the second.
    """
    before = target.piece(last)
    starts_a_word = text[:1] == b" " and text[1:2].isalpha() and not before[-1:].isspace()
    # A token that its own text does not give back says nothing about where tokens end.
    if starts_a_word or target.encode(before) != (last,):
        return target.encode(text), False
    tokens = target.encode(before + text)
    return (tokens[1:], False) if tokens[:1] == (last,) else (tokens, True)
