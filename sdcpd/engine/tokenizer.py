"""A GGUF file's vocabulary, without its weights."""

import ctypes
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sdcpd.engine.library import llama, open_model


@dataclass(frozen=True)
class Marker:
    """A control token, which only a chat template or a raw prompt may spell out."""

    token: int
    strips_left: bool
    strips_right: bool


class Tokenizer:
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
        template = llama.llama_model_chat_template(self._model, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None

        infill = tuple(
            getattr(llama, f"llama_vocab_fim_{part}")(vocabulary) for part in ("pre", "suf", "mid")
        )
        self.infill_tokens: tuple[int, ...] | None = infill if min(infill) >= 0 else None

        self.markers: dict[str, Marker] = {}
        # Those that a grammar names by id and never matches as text, by llguidance's own rule.
        self.specials: dict[str, int] = {}
        for token in range(self.size):
            flags = llama.llama_vocab_get_attr(vocabulary, token)
            if flags & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED):
                text = self.spelling(token)
                if flags & llama.LLAMA_TOKEN_ATTR_CONTROL or text[:1] + text[-1:] == "<>":
                    self.specials[text] = token
            is_control = flags & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN)
            if is_control and (spelling := self.spelling(token)):
                self.markers[spelling] = Marker(
                    token,
                    strips_left=bool(flags & llama.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(flags & llama.LLAMA_TOKEN_ATTR_RSTRIP),
                )

    def spelling(self, token: int) -> str:
        """As the vocabulary lists it; empty for a special token that the model does not have."""
        if token < 0:
            return ""
        return str(llama.llama_vocab_get_text(self.vocabulary, token).decode(errors="replace"))

    def encode(self, text: str, parse_markers: bool) -> list[int]:
        """Adds no BOS. Safe to call from several threads."""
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
        """The bytes that a token adds to the text. A control token adds none, unless spelled."""
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(
                self.vocabulary, token, buffer, room, 0, spells_markers
            )
            if length >= 0:
                return buffer.raw[:length]
            room = -length
