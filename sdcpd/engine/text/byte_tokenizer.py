"""A vocabulary as bytes, for text that may begin or end in the middle of a word or a character."""

import functools
import re
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sdcpd.engine.text.deep_stack import SHORT_TEXT
from sdcpd.engine.text.tokenizer import Tokenizer

# Drafting asks for the same words again and again.
REMEMBERED_TEXTS = 1 << 14
MAX_REMEMBERED_BYTES = 64
# What `surrogateescape` makes of bytes that are not UTF-8. A token that starts a character often
# holds the space before it too.
_BROKEN_RUN = re.compile("( ?[\udc80-\udcff]+)")
# Parts that are short enough for any thread's stack. Where it can, a part ends before a word.
_PART = re.compile(
    rf".{{1,{SHORT_TEXT}}}\Z|.{{1,{SHORT_TEXT - 1}}}\S(?= \S)|.{{{SHORT_TEXT}}}", re.DOTALL
)
# No vocabulary merges this character with the text that follows it.
_LEAD = "\x01"


class ByteTokenizer:
    """Turns any bytes into tokens that spell exactly those bytes.

    They are llama.cpp's own tokens wherever that is possible. But llama.cpp takes only whole
    characters, may put a space before a text or normalise it, and aborts on a byte for which a
    SentencePiece vocabulary has no token. There the longest tokens that fit are taken instead, and
    a byte that no token spells is left out. Text never becomes a control token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.size = tokenizer.size
        self.bos = tokenizer.bos if tokenizer.adds_bos else None
        self.eos = tokenizer.eos if tokenizer.eos >= 0 else None
        self.end_tokens = frozenset(tokenizer.end_tokens)
        # The control tokens, by their spellings.
        self.controls = {name: marker.token for name, marker in tokenizer.markers.items()}
        self.control_spellings = {token: name for name, token in self.controls.items()}
        self._pieces = [
            b"" if token in self.end_tokens else tokenizer.piece(token)
            for token in range(self.size)
        ]
        # SentencePiece has two tokens for most ASCII characters, and the later is the usual one.
        self._by_piece = {piece: token for token, piece in enumerate(self._pieces) if piece}
        self._longest = max(map(len, self._by_piece), default=0)
        self._unspellable = bytes(b for b in range(256) if bytes([b]) not in self._by_piece)
        self._encode_short = functools.lru_cache(REMEMBERED_TEXTS)(self._encode)
        self._lead = ""
        can_lead = self._can_spell(f"a {_LEAD}")
        if can_lead and self.decode(tokenizer.encode("a", False)) == b" a":
            self._lead = _LEAD

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes. Control tokens, end tokens and unknown ids have none."""
        return self._pieces[token] if token < self.size else b""

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def encode(self, data: bytes) -> tuple[int, ...]:
        return self._encode_short(data) if len(data) <= MAX_REMEMBERED_BYTES else self._encode(data)

    def _encode(self, data: bytes) -> tuple[int, ...]:
        tokens: list[int] = []
        runs = _BROKEN_RUN.split(data.decode(errors="surrogateescape"))
        for index, run in enumerate(runs):
            if index % 2:
                tokens += self._longest_first(run.encode(errors="surrogateescape"))
            else:
                for part in _PART.findall(run):
                    tokens += self._encode_text(part)
        return tuple(tokens)

    def _can_spell(self, text: str) -> bool:
        data = text.encode()
        return data.translate(None, self._unspellable) == data

    def _encode_text(self, text: str) -> list[int]:
        data = text.encode()
        if self._can_spell(" " + text):
            tokens = self._tokenizer.encode(self._lead + text, False)
            # The lead has taken the space that the vocabulary puts before every text.
            num_extra = len(self.decode(tokens)) - len(data)
            while num_extra > 0:
                num_extra -= len(self.piece(tokens.pop(0)))
            if self.decode(tokens) == data:
                return tokens
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        tokens = []
        start = 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._by_piece), start + 1)
            if (token := self._by_piece.get(data[start:end])) is not None:
                tokens.append(token)
            start = end
        return tokens

    @functools.cached_property
    def _in_order(self) -> tuple[list[bytes], NDArray[np.intp]]:
        pieces = sorted(self._by_piece)
        return pieces, np.array([self._by_piece[piece] for piece in pieces], np.intp)

    def extensions_of(self, start: bytes) -> NDArray[np.intp]:
        """Returns the tokens that begin with `start` and go on beyond it."""
        pieces, tokens = self._in_order
        first = bisect_left(pieces, start + b"\0")
        return tokens[first : bisect_left(pieces, start + b"\xff" * (self._longest + 1))]
