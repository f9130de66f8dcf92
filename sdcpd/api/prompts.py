"""From a request's prompt to tokens, and to the form that its answer must take."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from sdcpd.api import tool_formats
from sdcpd.api.errors import ApiError
from sdcpd.api.request import Chat, GenerationRequest, Infill, Json
from sdcpd.api.syntax import THINK, Syntax
from sdcpd.api.template import ChatTemplate
from sdcpd.api.tool_formats import GENERIC, ToolFormat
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

    def close(self) -> None:
        self._template.close()

    @cached_property
    def tool_format(self) -> ToolFormat:
        return tool_formats.detect_format(self._template)

    def encode(self, request: GenerationRequest) -> tuple[tuple[int, ...], Syntax]:
        """May take seconds; call it off the event loop."""
        tokenizer, prompt = self._tokenizer, request.prompt
        syntax = Syntax(tokenizer.specials, schema=request.schema)
        if isinstance(prompt, tuple):
            tokens = self.checked(prompt, "prompt")
        elif isinstance(prompt, Chat):
            tokens, syntax = self._encode_chat(prompt, syntax)
        elif isinstance(prompt, Infill):
            tokens = self._encode_infill(prompt)
        else:
            # Editors write their own markers into raw prompts, so there they are parsed.
            tokens = tokenizer.encode(prompt, True)
        if not isinstance(prompt, tuple) and tokenizer.adds_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        if not tokens:
            raise ApiError(
                "The prompt is empty.", "messages" if isinstance(prompt, Chat) else "prompt"
            )
        return tuple(tokens), syntax

    def checked(self, tokens: tuple[int, ...], param: str) -> list[int]:
        if not all(0 <= token < self._tokenizer.size for token in tokens):
            raise ApiError(
                f"Token ids in `{param}` must be 0 to {self._tokenizer.size - 1}.", param
            )
        return list(tokens)

    def _encode_infill(self, infill: Infill) -> list[int]:
        if self._tokenizer.infill_tokens is None:
            raise ApiError(
                "This model has no fill-in-the-middle tokens; leave `suffix` out.", "suffix"
            )
        prefix, suffix, middle = self._tokenizer.infill_tokens
        before, after = (self._tokenizer.encode(t, False) for t in (infill.before, infill.after))
        return [prefix, *before, suffix, *after, middle]

    def _encode_chat(self, chat: Chat, syntax: Syntax) -> tuple[list[int], Syntax]:
        """Markers that the template writes become control tokens; those in messages stay text."""
        # A message's markers pass through the template as stand-ins that no user can guess.
        tag = f"\ue000{secrets.token_hex(8)}"

        def hide(value: Any) -> Any:
            if isinstance(value, dict):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, str):
                return self._marker.sub(lambda m: f"{tag}{m[0].encode().hex()}\ue001", value)
            return [hide(item) for item in value] if isinstance(value, list) else value

        callable_tools = [
            tool
            for tool in chat.tools
            if chat.callable_tools is None or tool.name in chat.callable_tools
        ]
        form = self.tool_format
        # A call without an opener could not be told from an answer in JSON.
        form = GENERIC if callable_tools and syntax.schema is not None and not form.opener else form
        shown = chat.tools if callable_tools else ()
        arguments = dict(chat.template_arguments)
        if form.is_native:
            turns = tool_formats.native_turns(chat.messages, form)
            arguments |= (
                {"tools": [tool_formats.definition(tool) for tool in shown]} if shown else {}
            )
        else:
            turns = tool_formats.generic_turns(chat.messages, shown)
        rendered = self._render(hide(turns), hide(arguments))

        is_thinking = rendered.rstrip().endswith(THINK)
        has_thought = rendered.rstrip().endswith("</think>") or bool(chat.answer_start)
        return self._tokenise(rendered + hide(chat.answer_start), tag), replace(
            syntax,
            may_think=is_thinking or (self._template.knows_reasoning and not has_thought),
            is_thinking=is_thinking,
            tool_format=form,
            tools=callable_tools,
            must_call=chat.must_call,
            may_call_several=chat.may_call_several,
        )

    def _render(self, turns: list[Json], arguments: Json) -> str:
        """Many templates refuse or drop a late system message, or have no such role at all."""
        instructions = [turn["content"].strip() for turn in turns if turn["role"] == "system"]
        text, failure = None, None
        for arrangement in _arrangements(turns):
            try:
                text = self._template.render(arrangement, **arguments)
            except ApiError as error:
                failure = failure or error
                if error.code == "template_limit":
                    break
            else:
                # The ends only, because a template may take its own switches out of the middle.
                if all(each[:20] in text or each[-20:] in text for each in instructions):
                    break
        if text is None and failure:
            raise failure
        return text or ""

    def _tokenise(self, rendered: str, tag: str) -> list[int]:
        def restore(text: str) -> str:
            return re.sub(f"{tag}([0-9a-f]+)\ue001", lambda m: bytes.fromhex(m[1]).decode(), text)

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


def _arrangements(turns: list[Json]) -> Iterator[list[Json]]:
    yield turns
    system_first = sorted(turns, key=lambda turn: turn["role"] != "system")
    yield _alternating(system_first)
    yield _alternating([t | {"role": "user"} if t["role"] == "system" else t for t in system_first])


def _alternating(turns: list[Json]) -> list[Json]:
    """Joins neighbouring turns of one speaker, unless they are calls or results."""
    joined: list[Json] = []
    for (_, is_plain), group in groupby(
        turns, lambda turn: (turn["role"], turn["role"] != "tool" and "tool_calls" not in turn)
    ):
        same = list(group)
        content = "\n\n".join(turn["content"] for turn in same)
        joined += [same[0] | {"content": content}] if is_plain else same
    return joined
