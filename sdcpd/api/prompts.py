"""From a request's prompt to tokens."""

import re
import secrets

from sdcpd.api.errors import ApiError
from sdcpd.api.request import Chat, ChatMessage
from sdcpd.api.template import ChatTemplate
from sdcpd.engine.tokenizer import Tokenizer

_WHITESPACE = " \t\n\v\f\r"


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(
            tokenizer.chat_template,
            tokenizer.spelling(tokenizer.bos),
            tokenizer.spelling(tokenizer.eos),
        )
        longest_first = sorted(tokenizer.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, prompt: Chat | str | tuple[int, ...]) -> tuple[int, ...]:
        """May take seconds; call it off the event loop."""
        tokenizer = self._tokenizer
        if isinstance(prompt, tuple):
            if not all(0 <= token < tokenizer.size for token in prompt):
                raise ApiError(
                    f"Token ids in `prompt` must be 0 to {tokenizer.size - 1}.", "prompt"
                )
            tokens = list(prompt)
        else:
            # Editors write their own markers into raw prompts, so there they are parsed.
            tokens = (
                tokenizer.encode(prompt, True)
                if isinstance(prompt, str)
                else self._encode_chat(prompt)
            )
            if tokenizer.adds_bos and tokens[:1] != [tokenizer.bos]:
                tokens.insert(0, tokenizer.bos)
        if not tokens:
            raise ApiError(
                "The prompt is empty.", "messages" if isinstance(prompt, Chat) else "prompt"
            )
        return tuple(tokens)

    def _encode_chat(self, chat: Chat) -> list[int]:
        """Markers that the template writes become control tokens; those in messages stay text."""
        # A message's markers pass through the template as stand-ins that no user can guess.
        tag = f"\ue000{secrets.token_hex(8)}"

        def hide(text: str) -> str:
            return self._marker.sub(lambda found: f"{tag}{found[0].encode().hex()}\ue001", text)

        def restore(text: str) -> str:
            return re.sub(
                f"{tag}([0-9a-f]+)\ue001", lambda found: bytes.fromhex(found[1]).decode(), text
            )

        rendered = self._template.render(
            [ChatMessage(m.role, hide(m.content)) for m in chat.messages]
        )
        if tag not in rendered:
            return self._tokenizer.encode(rendered, True)
        parts = self._marker.split(rendered)
        markers = [None, *(self._tokenizer.markers[spelling] for spelling in parts[1::2]), None]
        tokens = []
        for text, before, after in zip(parts[::2], markers, markers[1:], strict=False):
            text = text.lstrip(_WHITESPACE) if before and before.strips_right else text
            text = text.rstrip(_WHITESPACE) if after and after.strips_left else text
            tokens += self._tokenizer.encode(restore(text), False)
            tokens += [after.token] if after else []
        return tokens
