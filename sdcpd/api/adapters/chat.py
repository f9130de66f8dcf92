"""/v1/chat/completions."""

import json
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sdcpd.api.adapters import fields
from sdcpd.api.adapters.choices import Alternatives, ChoiceFields, Choices
from sdcpd.api.adapters.fields import MAX_MESSAGES, FunctionFields, TextPart
from sdcpd.api.answers import Answer, Step, calls_in, joined
from sdcpd.api.request import Chat, ChatMessage, Json, ToolCall


class _Called(Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def read(self) -> ChatMessage:
        calls = (
            ToolCall(call.id or "", call.function.name, _as_text(call.function.arguments))
            for call in self.tool_calls or ()
        )
        role = "tool" if self.role == "function" else self.role
        return ChatMessage(
            "system" if role == "developer" else role,
            fields.text_of(self.content, "messages"),
            tuple(calls),
            self.tool_call_id or "",
            self.reasoning_content or "",
        )


def _as_text(arguments: str | Json | None) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {})


class _Tool(Struct):
    function: FunctionFields


class _Body(ChoiceFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None


class ChatCompletion(Choices):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, data: bytes) -> None:
        body = fields.read_json(data, _Body, {"echo": (False,), "suffix": ("",)})
        chat = Chat(
            tuple(message.read() for message in body.messages),
            tuple(tool.function.tool() for tool in body.tools or ()),
            may_call_several=body.parallel_tool_calls is not False,
            template_arguments=fields.reasoning_arguments(body.reasoning_effort),
        )
        chat = fields.openai_tool_choice(body.tool_choice).applied_to(chat)
        self._has_logprobs = bool(body.logprobs or body.top_logprobs)
        super().__init__(
            body, body.choices(chat, (body.top_logprobs or 0) if self._has_logprobs else None)
        )
        self._has_begun: set[int] = set()
        self._num_calls: Counter[int] = Counter()

    def whole(self, index: int, answer: Answer, step: Step) -> Json:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in calls_in(step.pieces)
        ]
        text = joined(step.pieces, "text")
        message: Json = {"role": "assistant", "content": text or (None if calls else "")}
        extras = {"reasoning_content": joined(step.pieces, "reasoning"), "tool_calls": calls}
        return {"message": message | _present(extras), "logprobs": self._logprobs(answer, step)}

    def chunk(self, index: int, answer: Answer, step: Step) -> Json:
        calls: dict[int, Json] = {}
        for piece in step.pieces:
            self._num_calls[index] += piece.kind == "call"
            number = self._num_calls[index] - 1
            if piece.kind == "call":
                function = {"name": piece.text, "arguments": ""}
                calls[number] = {"id": piece.call_id, "type": "function", "function": function}
            elif piece.kind == "arguments":
                call = calls.setdefault(number, {"function": {"arguments": ""}})
                call["function"]["arguments"] += piece.text
        delta = _present(
            {
                "content": joined(step.pieces, "text"),
                "reasoning_content": joined(step.pieces, "reasoning"),
                "tool_calls": [{"index": number} | call for number, call in calls.items()],
            }
        )
        if index not in self._has_begun:
            self._has_begun.add(index)
            delta = {"role": "assistant"} | (delta or {"content": ""})
        return {"delta": delta, "logprobs": self._logprobs(answer, step) if step.tokens else None}

    def _logprobs(self, answer: Answer, step: Step) -> Json | None:
        def entry(token: int, value: float) -> Json:
            data = answer.tokenizer.piece(token, spells_markers=True)
            return {"token": data.decode(errors="replace"), "logprob": value, "bytes": list(data)}

        content = [
            entry(token.id, token.logprob.value)
            | {"top_logprobs": [entry(*alternative) for alternative in token.logprob.top]}
            for token in step.tokens
            if token.logprob
        ]
        return {"content": content, "refusal": None} if self._has_logprobs else None


def _present(members: Json) -> Json:
    return {name: value for name, value in members.items() if value}
