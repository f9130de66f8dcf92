"""The bodies of Ollama's requests."""

from collections import defaultdict, deque
from dataclasses import replace
from itertools import product
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from sdcpd.api.dialects.common.bodies import checked, fields_in
from sdcpd.api.dialects.common.constraints import ResponseFormat
from sdcpd.api.dialects.common.keep_alive import seconds_to_keep
from sdcpd.api.dialects.common.long_chats import truncating
from sdcpd.api.dialects.common.reasoning import Word
from sdcpd.api.dialects.common.tools import Toolbox, ToolChoice
from sdcpd.api.dialects.common.transcript import MAX_SENT_MESSAGES, ChatTranscript
from sdcpd.api.dialects.ollama.options import read_options
from sdcpd.api.dialects.openai.chat import ChatTool
from sdcpd.api.dialects.openai.choices import Alternatives
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.images import as_text
from sdcpd.prompting.request import (
    Chat,
    ChatMessage,
    GenerationRequest,
    Infill,
    Json,
    Prompt,
    ToolCall,
)

T = TypeVar("T")


def read_body(data: bytes, kind: type[T]) -> T:
    """Parses a body as Go does: names in any case, and unknown ones ignored. Raises ApiError."""
    fields = _in_lower_case(fields_in(data))
    if isinstance(fields, dict) and isinstance(messages := fields.get("messages"), list):
        fields["messages"] = list(map(_in_lower_case, messages))
    return checked(fields, kind)


def _in_lower_case(value: object) -> object:
    return {k.lower(): item for k, item in value.items()} if isinstance(value, dict) else value


class Named(Struct, kw_only=True):
    """The fields of every request that names a model."""

    model: str | None = None
    # Older clients use this spelling.
    name: str | None = None
    stream: bool | None = None
    keep_alive: float | Word | None = None

    def model_name(self) -> str:
        if name := self.model or self.name:
            return name
        raise ApiError("model is required", "model")

    def keep_s(self) -> float | None:
        return seconds_to_keep(self.keep_alive)


class GeneratingBody(Named, kw_only=True):
    """The fields that /api/chat and /api/generate share."""

    format: Literal["json", ""] | Json | None = None
    think: bool | Word | None = None
    options: Json | None = None
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def read_prompt(self, dropped: list[str]) -> Prompt | None:
        """Returns the prompt, or None for a request that only loads or unloads its model."""
        raise NotImplementedError

    def request(self, prompt: Prompt, dropped: list[str]) -> GenerationRequest:
        options = read_options(self.options or {}, dropped)
        options.think = self.think
        given = {"type": "object"} if self.format in ("json", {}) else self.format
        schema = ResponseFormat(given) if isinstance(given, dict) else None
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        request = options.request(prompt, options.num_predict, options.stop, schema, alternatives)
        prompt = request.prompt
        if isinstance(prompt, Chat) and prompt.thinking is None and not prompt.answer_start:
            # On Ollama a model that can think does so unless it is told not to.
            prompt = replace(prompt, thinking=True, may_skip_thinking=True)
        return replace(request, prompt=prompt, is_from_ollama=True)


class GenerateBody(GeneratingBody, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[int] | None = None
    images: list[str] | None = None

    def read_prompt(self, dropped: list[str]) -> Prompt | None:
        if self.template and (self.raw or self.suffix):
            dropped.append("`template`, which is not used with `raw` or `suffix`")
        if self.images and (self.raw or self.suffix):
            raise unsupported("`images` with `raw` or `suffix`", "images")
        if self.suffix:
            return Infill(self.prompt or "", self.suffix)
        if self.raw or not (self.prompt or self.images):
            return self.prompt or None
        system = (ChatMessage("system", self.system),) if self.system else ()
        transcript = ChatTranscript("images", Toolbox(), dropped)
        transcript.add(ChatMessage("user", _text(self.prompt, self.images, transcript)))
        return Chat((*system, *transcript.messages()), go_template=self.template or "")

    def request(self, prompt: Prompt, dropped: list[str]) -> GenerationRequest:
        return replace(
            super().request(prompt, dropped),
            earlier_tokens=tuple(self.context or ()),
            truncates_tokens=self.truncate is not False,
        )


def _text(content: str | None, images: list[str] | None, transcript: ChatTranscript) -> str:
    """Places images as Ollama does: each at the next `[img]`, and any others before the text."""
    shown = [transcript.text_of_image(image, "image") for image in images or ()]
    first, *rest = (content or "").split("[img]", len(shown))
    placed = [image + text for image, text in zip(shown, rest, strict=False)]
    return "".join([*shown[len(rest) :], first, *placed])


class _Function(Struct):
    # A client resends its history for ever, so it could never get past a refusal of a past call.
    name: str = ""
    arguments: Json | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str | None = None
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Calls:
    """Pairs results with calls. Ollama's clients give them no ids, and at most the tool's name."""

    def __init__(self) -> None:
        self._count = 0
        # The last turn's calls that have no result yet, by their places in it.
        self._unanswered: dict[int, ToolCall] = {}
        # For each way to ask for a call, the places of those that fit. Some are already answered.
        self._places: defaultdict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)

    def made_in(self, message: _Message) -> tuple[ToolCall, ...]:
        self._unanswered.clear()
        self._places.clear()
        for place, given in enumerate(message.tool_calls or ()):
            self._count += 1
            call_id = given.id or f"call_{self._count}"
            call = ToolCall.of(call_id, given.function.name, given.function.arguments)
            self._unanswered[place] = call
            for key in product((call.id, None), (call.name, None)):
                self._places[key].append(place)
        return tuple(self._unanswered.values())

    def answered_by(self, result: _Message) -> str:
        """Returns the id of the first call that fits best: by its id, then by its name."""
        for key in product((result.tool_call_id, None), (result.tool_name, None)):
            places = self._places[key]
            while places:
                if call := self._unanswered.pop(places.popleft(), None):
                    return call.id
        return ""


class ChatBody(GeneratingBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_SENT_MESSAGES)] | None = None
    tools: list[ChatTool] | None = None

    def read_prompt(self, dropped: list[str]) -> Prompt | None:
        if not self.messages:
            return None
        toolbox = Toolbox()
        for tool in self.tools or ():
            tool.add_to(toolbox, dropped)
        truncates = self.truncate is not False
        transcript = ChatTranscript("messages", toolbox, dropped, truncates)
        calls = _Calls()
        for message in self.messages:
            if (message.role or "").lower() == "thinking":
                transcript.add_thought(message.content or message.thinking or "")
            else:
                text = _text(message.content, message.images, transcript)
                transcript.add(_read(message, text, calls))
        messages = transcript.messages()
        chat = Chat(tuple(messages))
        # As on Ollama, a last message from the assistant is continued. A format is for a whole
        # answer, so with one that message is a finished turn.
        is_last = len(messages) > 1 and messages[-1].role == "assistant"
        if is_last and not messages[-1].tool_calls and self.format in (None, ""):
            chat = Chat(tuple(messages[:-1]), answer_start=as_text(messages[-1]).content)
        chat = truncating(chat, "messages") if truncates else chat
        return toolbox.offered_in(chat, ToolChoice(), may_call_several=True)


def _read(message: _Message, text: str, calls: _Calls) -> ChatMessage:
    match (message.role or "").lower():
        case "system" | "developer":
            return ChatMessage("system", text)
        case "user" | "human" | "":
            return ChatMessage("user", text)
        case "assistant" | "ai" | "model":
            made = calls.made_in(message)
            return ChatMessage("assistant", text, made, reasoning=message.thinking or "")
        case "tool" | "function" | "ipython":
            return ChatMessage("tool", text, call_id=calls.answered_by(message))
    # Ollama takes any role. Templates do not, so the model is told in words who is speaking.
    return ChatMessage("user", f"{message.role}: {text}")
