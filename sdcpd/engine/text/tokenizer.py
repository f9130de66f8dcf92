"""A GGUF file's vocabulary, without its weights."""

import ctypes
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sdcpd.engine.library import llama, open_model

_TAG_STARTS = ("<", "[", "]", "\N{FULLWIDTH VERTICAL LINE}")


@dataclass(frozen=True)
class Marker:
    """A special token, and whether it swallows the white space on either side of its spelling."""

    token: int
    strips_left: bool
    strips_right: bool


class Tokenizer:
    """llama.cpp's tokenizer for one model, with its special tokens and chat templates."""

    def __init__(self, path: Path) -> None:
        self._model = open_model(path, vocab_only=True)
        weakref.finalize(self, llama.llama_model_free, self._model).atexit = False
        self.vocabulary = vocabulary = llama.llama_model_get_vocab(self._model)
        self.size: int = llama.llama_vocab_n_tokens(vocabulary)
        self.bos: int = llama.llama_vocab_bos(vocabulary)
        self.eos: int = llama.llama_vocab_eos(vocabulary)
        self.adds_bos = bool(llama.llama_vocab_get_add_bos(vocabulary)) and self.bos >= 0
        self.end_tokens = tuple(
            t for t in range(self.size) if llama.llama_vocab_is_eog(vocabulary, t)
        )
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(vocabulary, ctypes.byref(count))
        # Tokens that the model's makers say must never be sampled.
        self.suppressed_tokens: tuple[int, ...] = tuple(
            token
            for token in (suppressed[: count.value] if suppressed else ())
            if 0 <= token < self.size
        )
        self.chat_template = self.template(None)
        # Some files have a second template, for requests that offer tools.
        self.tool_use_template = self.template(b"tool_use")

        infill = tuple(
            getattr(llama, f"llama_vocab_fim_{part}")(vocabulary) for part in ("pre", "suf", "mid")
        )
        self.infill_tokens: tuple[int, ...] | None = infill if min(infill) >= 0 else None
        # Each is negative in a model that lacks it.
        self.repository_start: int = llama.llama_vocab_fim_rep(vocabulary)
        self.file_separator: int = llama.llama_vocab_fim_sep(vocabulary)

        # Control tokens, by spelling. They print nothing, and plain text never becomes one.
        self.markers: dict[str, Marker] = {}
        # User-defined tokens that look like marks, such as `<think>`. They print their spelling,
        # and llama.cpp finds them in any text.
        self.tags: dict[str, Marker] = {}
        for spelling, marker, is_control in self._special_tokens():
            if is_control and spelling:
                self.markers[spelling] = marker
            elif len(spelling) > 2 and spelling.startswith(_TAG_STARTS):
                self.tags[spelling] = marker

    def _special_tokens(self) -> Iterator[tuple[str, Marker, bool]]:
        """Yields (spelling, marker, is_control) for each control or user-defined token."""
        for token in range(self.size):
            flags = llama.llama_vocab_get_attr(self.vocabulary, token)
            is_control = flags & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN)
            if is_control or flags & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                marker = Marker(
                    token,
                    strips_left=bool(flags & llama.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(flags & llama.LLAMA_TOKEN_ATTR_RSTRIP),
                )
                yield self.spelling(token), marker, bool(is_control)

    def setting(self, key: str, default: str) -> str:
        """Returns a short value of the file's metadata, as llama.cpp prints it."""
        value = ctypes.create_string_buffer(32)
        llama.llama_model_meta_val_str(self._model, key.encode(), value, len(value))
        return value.value.decode(errors="replace") or default

    def template(self, name: bytes | None) -> str | None:
        source = llama.llama_model_chat_template(self._model, name)
        return str(source.decode(errors="replace")) if source else None

    def spelling(self, token: int) -> str:
        """Returns a token as the vocabulary lists it, or "" for an absent one's negative id."""
        if token < 0:
            return ""
        return str(llama.llama_vocab_get_text(self.vocabulary, token).decode(errors="replace"))

    def encode(self, text: str, parse_markers: bool) -> list[int]:
        """Returns a text's tokens, with no BOS. Safe to call from several threads."""
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama.llama_token * room)()
            count = llama.llama_tokenize(
                self.vocabulary, data, len(data), tokens, room, False, parse_markers
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.piece(t, spells_markers=True) for t in tokens).decode(errors="replace")

    def piece(self, token: int, spells_markers: bool = False) -> bytes:
        """Returns the bytes that a token adds to a text: none for a control one, unless spelled."""
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(
                self.vocabulary, token, buffer, room, 0, spells_markers
            )
            if length >= 0:
                return buffer.raw[:length]
            room = -length
