"""BERT's WordPiece tokenizer, as transformers has it.

llama.cpp's own keeps only the first letter of a Korean syllable, drops the vowel signs of Indian
scripts, and cuts up words of any length, so it would give the model tokens it was not trained on.
"""

import functools
import string
import unicodedata
from collections.abc import Callable, Mapping

# In a GGUF file this is put before each piece that begins a word.
WORD_START = "\u2581"
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
# A longer word is one unknown token.
MAX_WORD_LENGTH = 100
MAX_REMEMBERED = 1 << 16
# Each of these characters is a word by itself.
_IDEOGRAPHS = (
    range(0x3400, 0x4DC0),
    range(0x4E00, 0xA000),
    range(0xF900, 0xFB00),
    range(0x20000, 0x2A6E0),
    range(0x2A700, 0x2B820),
    range(0x2B920, 0x2CEB0),
    range(0x2F800, 0x2FA20),
)


class _Replacements(dict[int, str]):
    """A table for `str.translate` that fills as characters are met."""

    def __init__(self, replace: Callable[[str], str]) -> None:
        self._replace = replace

    def __missing__(self, code: int) -> str:
        if len(self) >= MAX_REMEMBERED:
            self.clear()
        self[code] = self._replace(chr(code))
        return self[code]


class WordPieces:
    def __init__(
        self, pieces: Mapping[str, int], unknown: int, lowercases: bool, strips_accents: bool
    ) -> None:
        """`pieces` are spelled as in a GGUF file, and leave out the special tokens."""
        self._starts = {p[1:]: t for p, t in pieces.items() if p.startswith(WORD_START)}
        self._continuations = {p: t for p, t in pieces.items() if not p.startswith(WORD_START)}
        self._longest = max(map(len, pieces), default=0)
        self._unknown = unknown
        self._lowercases = lowercases
        self._strips_accents = strips_accents
        self._replacements = _Replacements(self._normalised)
        self._remembered_split = functools.lru_cache(MAX_REMEMBERED)(self._split)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for word in text.translate(self._replacements).split():
            if len(word) > MAX_WORD_LENGTH:
                tokens.append(self._unknown)
            else:
                tokens += self._remembered_split(word)
        return tokens

    def _normalised(self, character: str) -> str:
        """What stands for a character, with spaces around it if it is a word by itself."""
        if character in "\t\n\r":
            return " "
        if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
            return ""
        text = character
        if self._strips_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        if self._lowercases:
            text = text.lower()
        if any(ord(character) in block for block in _IDEOGRAPHS):
            return f" {text} "
        return "".join(f" {part} " if _is_punctuation(part) else part for part in text)

    def _split(self, word: str) -> tuple[int, ...]:
        """Takes the longest piece that fits, again and again."""
        tokens = []
        pieces = self._starts
        while word:
            for length in range(min(len(word), self._longest), 0, -1):
                if (token := pieces.get(word[:length])) is not None:
                    break
            else:
                return (self._unknown,)
            tokens.append(token)
            word = word[length:]
            pieces = self._continuations
        return tuple(tokens)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
