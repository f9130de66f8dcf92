"""Reads the bodies of /v1/chat/completions and /v1/completions.

Unknown fields are ignored and null means absent. A field that would change the answer and that we
do not implement is refused by name.
"""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sdcpd.api.errors import ApiError
from sdcpd.api.request import Chat, ChatMessage, GenerationRequest
from sdcpd.protocol.messages import Sampling

MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Each with the values that leave the answer as it is.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logit_bias": ({}, []),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "typical_p": (1,),
    "mirostat": (0,),
    "ignore_eos": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "grammar": ("",),
    "json_schema": (),
    "chat_template_kwargs": ({},),
    "modalities": (["text"],),
    "audio": (),
}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

T = TypeVar("T")
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class SamplingFields(Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 32)] | None = None
    seed: int | None = None

    def profile(self) -> Sampling:
        return Sampling(
            temperature_milli=None if self.temperature is None else round(1000 * self.temperature),
            top_p_milli=None if self.top_p is None else round(1000 * self.top_p),
            top_k=None if self.top_k is None else max(0, self.top_k),
            seed=None if self.seed is None else self.seed % (1 << 64),
        )


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Common(SamplingFields, kw_only=True):
    # llama-server's clients send -1 for no limit.
    max_tokens: Annotated[int, Meta(ge=-1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=-1)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    speculative: bool | None = None
    cache_prompt: bool | None = None


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[Any] | None = None


class _ChatBody(_Common, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class _CompletionBody(_Common, kw_only=True):
    prompt: str | list[int | str | list[int]]


@dataclass(frozen=True)
class Parsed:
    request: GenerationRequest
    streams: bool
    streams_usage: bool


def read_json(data: bytes, kind: type[T]) -> tuple[T, dict[str, Any]]:
    try:
        # Python's parser, because it takes a BOM and the half surrogates that cut-off logs hold.
        fields = _mended(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    try:
        return msgspec.convert(fields, kind), fields
    except msgspec.ValidationError as error:
        named = re.search(r"(?:at `\$\.|missing required field `(?=\w+`$))(\w+)", str(error))
        raise ApiError(f"The request is not valid: {error}", named[1] if named else None) from None


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return _LONE_SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    return [_mended(item) for item in value] if isinstance(value, list) else value


def parse_chat(data: bytes) -> Parsed:
    body, fields = read_json(data, _ChatBody)
    return _parse(body, fields, Chat(tuple(map(_chat_message, body.messages))))


def parse_completion(data: bytes) -> Parsed:
    body, fields = read_json(data, _CompletionBody)
    prompt = body.prompt
    if isinstance(prompt, str):
        return _parse(body, fields, prompt)
    if len(prompt) == 1 and not isinstance(only := prompt[0], int):
        return _parse(body, fields, only if isinstance(only, str) else tuple(only))
    tokens = tuple(item for item in prompt if isinstance(item, int))
    if len(tokens) < len(prompt):
        raise ApiError("Several prompts in one request are not supported.", "prompt")
    return _parse(body, fields, tokens)


def _chat_message(message: _Message) -> ChatMessage:
    if message.tool_calls or message.role in ("tool", "function"):
        raise ApiError("Tool calls and tool results are not supported.", "messages")
    content = message.content or ""
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                raise ApiError(f"Content of type {part.type[:40]!r} is not supported.", "messages")
        content = "\n".join(part.text or "" for part in content)
    return ChatMessage("system" if message.role == "developer" else message.role, content)


def _parse(body: _Common, fields: dict[str, Any], prompt: Chat | str | tuple[int, ...]) -> Parsed:
    if fields.get("tool_choice") == "none":
        fields = fields | {"tools": None}
    for name, harmless in UNSUPPORTED.items():
        value = fields.get(name)
        # For completions, `logprobs: 0` asks for the chosen tokens' values, though 0 == False.
        is_harmless = value in harmless and not (name == "logprobs" and value is not False)
        if value is not None and not is_harmless:
            raise ApiError(
                f"`{name}` is not supported; leave it out.", name, code="unsupported_parameter"
            )

    limit_name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    limit: int | None = getattr(body, limit_name)
    if limit == 0:
        raise ApiError(f"`{limit_name}` must be at least 1.", limit_name)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    request = GenerationRequest(
        prompt,
        body.profile(),
        max_tokens=None if limit == -1 else limit,
        stop_strings=tuple(filter(None, stops)),
        speculative=body.speculative is not False,
        uses_cache=body.cache_prompt is not False,
    )
    streams_usage = bool(body.stream_options and body.stream_options.include_usage)
    return Parsed(request, bool(body.stream), streams_usage)
