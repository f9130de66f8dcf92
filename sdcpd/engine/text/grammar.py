"""Grammars, through llguidance."""

import threading
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from sdcpd.engine.text.deep_stack import TOKENIZE_ADDRESS
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.protocol.logit_processor import GrammarFailed

# A verbose error quotes the text so far, which must not reach a log.
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_REASON_LENGTH = 300
# llguidance knows a special token by this first byte, which UTF-8 never has.
_SPECIAL_PREFIX = b"\xff"


class _Matcher:
    """A Grammar that llguidance's matcher follows through a text."""

    def __init__(self, matcher: LLMatcher, index: LLTokenizer) -> None:
        self._matcher, self._index = matcher, index

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error() or not bits.any():
            raise GrammarFailed(_reason(self._matcher.get_error()))
        return np.unpackbits(bits, bitorder="little")[: self._index.vocab_size].view(np.bool_)

    def forced(self) -> int | None:
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def allows(self, token: int) -> bool:
        if self._matcher.is_stopped():  # then it validates nothing, not even the end
            return token in self._index.eos_tokens
        return token < self._index.vocab_size and self._matcher.validate_tokens([token]) == 1

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def fork(self) -> "_Matcher":
        return _Matcher(self._matcher.deep_copy(), self._index)


def _reason(error: str) -> str:
    """Returns the cause in one of llguidance's messages, without the grammar or text it quotes."""
    first, *rest = error.strip().split("\n")
    if first.startswith("NoExtension"):
        return "no token can come next, since a rule can never end or nothing matches it"
    if first.endswith("regex parse error:"):
        # The pattern and a line of carets come before the cause.
        causes = (line.removeprefix("error:") for line in rest if line.startswith("error:"))
        return first[:_MAX_REASON_LENGTH] + next(causes, "")
    return first[:_MAX_REASON_LENGTH] or "no token can come next"


def _index_of(tokenizer: Tokenizer) -> LLTokenizer:
    """Indexes a vocabulary, keeping only its control and end tokens from matching text.

    llguidance's own loader does the same to user-defined tokens such as `<code>`, which would ban
    them from every string and all free text. A rule can still name any token by its id.
    """
    pieces = [tokenizer.piece(token, spells_markers=True) for token in range(tokenizer.size)]
    for token in {*tokenizer.end_tokens, *(marker.token for marker in tokenizer.markers.values())}:
        pieces[token] = _SPECIAL_PREFIX + pieces[token]
    ends = sorted(tokenizer.end_tokens, key=lambda token: token != tokenizer.eos)
    index: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
        tokens=pieces,
        vocab_ptr=tokenizer.vocabulary,
        tokenize_fptr=TOKENIZE_ADDRESS,
        eos_token=ends or tokenizer.eos,
        slices=None,
    )
    return index


class Grammars:
    """Compiles grammars for one vocabulary. Safe for several threads.

    It indexes the vocabulary on first use, which takes about a second.
    """

    def __init__(self, tokenizer: Callable[[], Tokenizer]) -> None:
        self._open_tokenizer = tokenizer
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()

    def _index(self) -> LLTokenizer:
        with self._lock:
            if self._indexed is None:
                # Kept, because the index goes on calling it.
                self._tokenizer = self._open_tokenizer()
                self._indexed = _index_of(self._tokenizer)
            return self._indexed

    def compile(self, lark: str) -> _Matcher:
        """Returns a matcher at the start of a Lark grammar, or raises GrammarFailed."""
        index = self._index()
        matcher = LLMatcher(index, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise GrammarFailed(_reason(matcher.get_error()))
        return _Matcher(matcher, index)
