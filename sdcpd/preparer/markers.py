"""Keeps a user's text from becoming the special tokens that give a prompt its structure.

Before a conversation goes to the template, a flag is put after every character of it that could
begin a marker. A spelling with a flag inside is no marker, to the template or to us, whatever the
template cuts out of the text or joins it to. The flags come out again as the prompt is tokenised.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sdcpd.api_errors import ApiError
from sdcpd.engine.text.spellings import pattern_for
from sdcpd.engine.text.tokenizer import Marker, Tokenizer

_BRACKETS = ("<", "[")
_BARS = ("|", "\N{FULLWIDTH VERTICAL LINE}")
_C_WHITESPACE = " \t\n\v\f\r"
# Rare ideographs. They have no case and count as printable, so `upper` and `repr` leave them alone.
_FLAGS = range(0x20000, 0x2A6E0)
_ESCAPED_PAIR = re.compile(r"ud8[0-9a-f]{2}\\+ud[c-f][0-9a-f]{2}")


@dataclass(frozen=True)
class Flag:
    """A character that one request does not have."""

    character: str

    @classmethod
    def absent_from(cls, request: object) -> Iterator["Flag"]:
        """Yields the flags that `request` lacks, even as JSON escapes. Raises ApiError after."""
        text = json.dumps(request, default=lambda each: getattr(each, "__dict__", None)).lower()
        taken = {pair.replace("\\", "") for pair in _ESCAPED_PAIR.findall(text)}
        for code in _FLAGS:
            flag = cls(chr(code))
            if flag.escaped.replace("\\", "") not in taken:
                yield flag
        message = "A chat cannot hold every character from U+20000 to U+2A6DF at once."
        raise ApiError(message, "messages")

    @property
    def escaped(self) -> str:
        """The character as a template leaves it if it writes JSON in ASCII."""
        return json.dumps(self.character)[1:-1]

    def removed_from(self, text: str) -> str:
        return text.replace(self.character, "").replace(self.escaped, "")


class MarkerGuard:
    """Flags and tokenises for one vocabulary, in time that is linear in the text.

    It guards every control token, and the tags that the template or the output format uses or that
    have a bar in them. Other tags, such as Gemma's `<table>`, belong to ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, structure: str) -> None:
        """Finds the markers to guard. `structure` holds every mark of the prompts and answers."""
        self._tokenizer = tokenizer
        tags = {
            spelling: tag
            for spelling, tag in tokenizer.tags.items()
            if any(bar in spelling for bar in _BARS) or spelling in structure
        }
        self._markers = tokenizer.markers | tags
        self._any_marker = pattern_for(self._markers)
        self._any_tag = pattern_for(tags)
        unusual = pattern_for(each for each in self._markers if not each.startswith(_BRACKETS))
        self._unusual_start = re.compile(f"(?={unusual.pattern})(?s:.)")
        # Some templates put a schema's keys between brackets of their own.
        self._tag_names = {each[1:-1].removeprefix("/") for each in self._markers if each[0] == "<"}

    def flagged(self, value: Any, flag: Flag) -> Any:
        """Returns a copy of a JSON value in which no string can become a marker."""
        if isinstance(value, dict):
            return {
                self.flagged(key, flag): self.flagged(item, flag) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.flagged(item, flag) for item in value]
        if not isinstance(value, str):
            return value
        if value and value.removeprefix("/") in self._tag_names:
            return flag.character + self._flagged_text(value, flag)
        return self._flagged_text(value, flag)

    def _flagged_text(self, text: str, flag: Flag) -> str:
        text = self._unusual_start.sub(rf"\g<0>{flag.character}", text)
        for bracket in _BRACKETS:
            text = text.replace(bracket, bracket + flag.character)
        return text

    def tokenise(self, rendered: str, flag: Flag) -> list[int]:
        """Tokenises a prompt. Only the markers that the template wrote become their tokens."""
        plain = flag.removed_from(rendered)
        own = list(self._own_markers(rendered, flag))
        if [match[0] for match in own] == self._any_marker.findall(plain):
            return self._tokenizer.encode(plain, True)
        tokens: list[int] = []
        position = 0
        before: Marker | None = None
        for match in own:
            marker = self._markers[match[0]]
            text = flag.removed_from(rendered[position : match.start()])
            tokens += self._as_text(_stripped(text, before, marker))
            tokens.append(marker.token)
            position = match.end()
            before = marker
        return tokens + self._as_text(
            _stripped(flag.removed_from(rendered[position:]), before, None)
        )

    def _own_markers(self, rendered: str, flag: Flag) -> Iterator[re.Match[str]]:
        for match in self._any_marker.finditer(rendered):
            # A marker of one character has no inside, so its flag comes after it.
            if len(match[0]) > 1 or not rendered.startswith(flag.character, match.end()):
                yield match

    def _as_text(self, text: str) -> list[int]:
        """Tokenises plain text, cut just inside each tag, since llama.cpp finds tags anywhere."""
        tokens: list[int] = []
        start = 0
        while start < len(text):
            tag = self._any_tag.search(text, start)
            end = tag.start() + 1 if tag else len(text)
            lead, num_lead_tokens = self._continuation_lead if start else ("", 0)
            tokens += self._tokenizer.encode(lead + text[start:end], False)[num_lead_tokens:]
            start = end
        return tokens

    @cached_property
    def _continuation_lead(self) -> tuple[str, int]:
        """What to put before a text that continues another, and how many tokens that makes.

        Some vocabularies begin each text with a space, which a throwaway line break can take.
        """
        if self._tokenizer.decode(self._tokenizer.encode("a", False)) == "a":
            return "", 0
        return "\n", len(self._tokenizer.encode("\n", False))


def _stripped(text: str, before: Marker | None, after: Marker | None) -> str:
    if before and before.strips_right:
        text = text.lstrip(_C_WHITESPACE)
    if after and after.strips_left:
        text = text.rstrip(_C_WHITESPACE)
    return text
