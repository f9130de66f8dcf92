"""llama.cpp's tokens for any text, at a cost that is linear in its length."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from sdcpd.engine.text.deep_stack import with_stack_for
from sdcpd.engine.text.spellings import pattern_for
from sdcpd.engine.text.tokenizer import Marker, Tokenizer

# A longer run of spaces, or of other characters, is cut, which bounds the stack that it needs.
MAX_RUN = 1 << 17
# A text that may be far too long is first counted in pieces of this many characters.
PIECE = 1 << 15
# Roles and line breaks come between markers again and again, so their tokens are remembered.
MAX_REMEMBERED_LENGTH = 16

_C_WHITESPACE = " \t\n\v\f\r"


class TooManyTokens(Exception):
    """A text has more tokens than `limited_to` allows. `estimate` is about how many."""

    def __init__(self, estimate: int) -> None:
        super().__init__(estimate)
        self.estimate = estimate


class LinearTokenizer(Tokenizer):
    """Takes special tokens out of a text itself, and gives llama.cpp only what lies between them.

    llama.cpp searches the whole text once for each special token of the vocabulary, and takes
    quadratic time in the number that it finds. The tokens are the same as its own, except where a
    run of more than MAX_RUN characters is cut.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.control_tokens: list[int] = []
        special: dict[str, Marker] = {}
        user_defined: dict[str, Marker] = {}
        for spelling, marker, is_control in self._special_tokens():
            special.setdefault(spelling, marker)
            if is_control:
                self.control_tokens.append(marker.token)
            else:
                user_defined.setdefault(spelling, marker)
        # llama.cpp finds user-defined tokens even when it is told to parse no markers.
        self._splitters = {True: _Splitter(special), False: _Splitter(user_defined)}
        llama_encode = self._llama_encode
        self._encode_short = functools.lru_cache(256)(lambda text: llama_encode(text, False))

        # Some vocabularies put a space before every text, so cutting one would add to it. They
        # have no pre-tokenizer that recurses.
        letter = llama_encode("a", False)
        self._can_cut = self.decode(letter) == "a"
        # Of those, some leave the space out after a special token, so they must be shown one.
        self._leads = {
            parse_markers: lead
            for parse_markers, markers in ((True, special), (False, user_defined))
            if (lead := next(iter(markers), ""))
            and llama_encode(lead + "a", parse_markers)[1:] != letter
        }
        self._limit: int | None = None
        self._num_tokens = 0

    @contextlib.contextmanager
    def limited_to(self, num_tokens: int) -> Iterator[None]:
        """Makes `encode` raise TooManyTokens once its calls in the block together pass the limit.

        Cutting a text into pieces adds a few tokens, so the limit should be a generous one.
        """
        self._limit = num_tokens
        self._num_tokens = 0
        try:
            yield
        finally:
            self._limit = None

    def encode(self, text: str, parse_markers: bool) -> list[int]:
        """Returns a text's tokens, with no BOS, and counts them towards any limit."""
        if self._limit is None:
            return self._encode_whole(text, parse_markers)
        # Few tokens are shorter than three characters, so this spares prompts that fit a second
        # pass, and no text is tokenised whole that is much longer than the limit.
        if len(text) > max(PIECE, 3 * self._limit):
            self._count_in_pieces(text, parse_markers, self._limit)
        tokens = self._encode_whole(text, parse_markers)
        self._num_tokens += len(tokens)
        if self._num_tokens > self._limit:
            raise TooManyTokens(self._num_tokens)
        return tokens

    def _llama_encode(self, text: str, parse_markers: bool) -> list[int]:
        """Tokenises with llama.cpp itself. Every text that reaches it goes through here."""
        return super().encode(text, parse_markers)

    def _count_in_pieces(self, text: str, parse_markers: bool, limit: int) -> None:
        # A run has so few tokens that all of it may have to be counted, but its pieces are alike.
        count_in = functools.cache(lambda piece: len(self._encode_whole(piece, parse_markers)))
        count = 0
        for start in range(0, len(text), PIECE):
            end = min(start + PIECE, len(text))
            count += count_in(text[start:end])
            if self._num_tokens + count > limit:
                raise TooManyTokens(self._num_tokens + count * len(text) // end)

    def _encode_whole(self, text: str, parse_markers: bool) -> list[int]:
        tokens: list[int] = []
        for part in self._splitters[parse_markers].split(text):
            if isinstance(part, int):
                tokens.append(part)
            elif tokens and (lead := self._leads.get(parse_markers)):
                tokens += self._llama_encode(lead + part, parse_markers)[1:]
            elif len(part) <= MAX_REMEMBERED_LENGTH:
                tokens += self._encode_short(part)
            else:
                pieces = _cut_in_long_runs(part) if self._can_cut else [part]
                for piece, copies in itertools.groupby(pieces):
                    # A word may be a run of punctuation and then a run of line breaks.
                    longest_word = min(len(piece), 2 * MAX_RUN)
                    encode = functools.partial(self._llama_encode, piece, False)
                    tokens += with_stack_for(longest_word, encode) * len(list(copies))
        return tokens


def _cut_in_long_runs(text: str) -> Iterator[str]:
    start = 0
    # Looking behind starts a match only where a run starts, which keeps the search linear.
    long_run = rf"(?<!\S)\S{{{MAX_RUN},}}|(?<!\s)\s{{{MAX_RUN},}}"
    for run in re.finditer(long_run, text) if len(text) > MAX_RUN else ():
        for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN):
            yield text[start:cut]
            start = cut
    yield text[start:]


class _Splitter:
    """Finds special tokens as llama.cpp does: where two overlap, the longer one wins."""

    def __init__(self, markers: Mapping[str, Marker]) -> None:
        self._markers = markers
        self._longest = pattern_for(markers)

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the special tokens, and the texts between them that are not empty."""
        position = 0
        for start, end, token in sorted(self._choose(text)):
            if start > position:
                yield text[position:start]
            yield token
            position = end
        if position < len(text):
            yield text[position:]

    def _choose(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yields each special token after its span, which includes any spaces that it strips."""
        # By length in bytes: where each candidate starts and ends.
        candidates: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        match = self._longest.search(text)
        while match:
            candidates[len(match[0].encode())].append(match.span())
            match = self._longest.search(text, match.start() + 1)

        is_taken = bytearray(len(text))
        while candidates:
            for start, end in sorted(candidates.pop(max(candidates))):
                if (obstacle := is_taken.find(1, start, end)) >= 0:
                    if shorter := self._longest.match(text, start, obstacle):
                        candidates[len(shorter[0].encode())].append(shorter.span())
                    continue
                marker = self._markers[text[start:end]]
                while marker.strips_left and _is_free_space(text, is_taken, start - 1):
                    start -= 1
                while marker.strips_right and _is_free_space(text, is_taken, end):
                    end += 1
                is_taken[start:end] = b"\1" * (end - start)
                yield start, end, marker.token


def _is_free_space(text: str, is_taken: bytearray, position: int) -> bool:
    return 0 <= position < len(text) and not is_taken[position] and text[position] in _C_WHITESPACE
