"""The body of a request to /v1/responses."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sdcpd.api.dialects.common import client_tools, tools
from sdcpd.api.dialects.common.bodies import checked
from sdcpd.api.dialects.common.constraints import schema_in
from sdcpd.api.dialects.common.fields import CommonFields, Limit, StopString, StopStrings
from sdcpd.api.dialects.common.long_chats import Truncation, truncating
from sdcpd.api.dialects.common.reasoning import ReasoningObject, Word
from sdcpd.api.dialects.common.tools import ClientName, Toolbox
from sdcpd.api.dialects.common.transcript import MAX_SENT_MESSAGES, ChatTranscript, Part
from sdcpd.api.dialects.openai.responses.tools import ActiveTools, ResponsesTool, ToolUpdate
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.images import as_text
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Json, ToolCall

_LOGPROBS = "message.output_text.logprobs"
_CALLS = [f"{kind}_call" for kind in ("function", "custom_tool", *client_tools.OPENAI)]
_CALL_ITEMS = (*_CALLS, "tool_search_call")
_RESULT_ITEMS = (*(f"{call}_output" for call in _CALLS), "tool_search_output")
# What OpenAI's servers did in an earlier turn, and the use of tools that the model is not given.
# The answers that came of them are items of their own.
_LEFT_OUT_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("clock_call", "clock_call_output", "reasoning_deadline", "program", "program_output"),
    *("computer_call", "computer_call_output", "video_read_call", "video_read_call_output"),
    *("video_metadata_call", "video_metadata_call_output"),
)
# Only OpenAI's servers can decrypt the summary in a `compaction` item.
_COMPACTION_NOTE = "[The earlier part of this conversation was left out here.]"


class _ShellOutput(Part):
    """`Part` with what a shell's output has in place of a type and a text."""

    type: str = "shell_output"
    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None

    def as_part(self) -> Part:
        if self.outcome is None:
            return self
        return Part("text", f"{self.stdout or ''}{self.stderr or ''}\n{json.dumps(self.outcome)}")


class _Text(Struct):
    format: Json | None = None


class _Update(Struct):
    """A `configuration_update` item. What it sets holds until a later one changes it."""

    reasoning: ReasoningObject | None = None
    text: _Text | None = None
    tools: ToolUpdate | None = None


class _Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    tools: list[ResponsesTool] | Json | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: Json | None = None
    operation: Json | None = None
    output: str | list[_ShellOutput] | Json | None = None
    status: str | None = None
    current_time: str | None = None
    # Only a `configuration_update` gives these a meaning, so only there are they checked.
    reasoning: object = None
    text: object = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role)

    def as_update(self) -> _Update:
        members = {"reasoning": self.reasoning, "text": self.text, "tools": self.tools}
        return checked(members, _Update)

    def listed_tools(self) -> list[ResponsesTool]:
        return self.tools if isinstance(self.tools, list) else []

    def call(self) -> ToolCall:
        kind = str(self.type).removesuffix("_call")
        name = ClientName(self.name or kind, namespace=self.namespace).for_model
        if kind == "custom_tool":
            return ToolCall.of(self.call_id, name, {"input": self.input or ""})
        if isinstance(self.arguments, str):
            return ToolCall.of(self.call_id, name, self.arguments or "{}")
        given = self.arguments or self.action or self.operation or {}
        if tool := client_tools.OPENAI.get(kind):
            # The API adds members that the model did not write.
            known = tool.parameters["properties"]
            given = {k: v for k, v in given.items() if k in known and v is not None}
        return ToolCall.of(self.call_id, name, given)


class _Reader:
    """Reads the input's items in order. Several may make up one turn."""

    def __init__(self, toolbox: Toolbox, dropped: list[str], truncates: bool) -> None:
        self._toolbox = toolbox
        self._dropped = dropped
        self._transcript = ChatTranscript("input", toolbox, dropped, truncates)

    def messages(self, items: list[_Item]) -> tuple[ChatMessage, ...]:
        for item in items:
            if message := self._read(item):
                self._transcript.add(message)
        turns: list[ChatMessage] = []
        for role, run in groupby(self._transcript.messages(), lambda message: message.role):
            messages = list(run)
            turns += [_joined(messages)] if role == "assistant" else messages
        if not turns:
            raise ApiError("The input has no messages.", "input")
        return tuple(turns)

    def _read(self, item: _Item) -> ChatMessage | None:
        text_of = self._transcript.text_of
        match item.type:
            case "message" | None if item.role:
                role = "system" if item.role == "developer" else item.role
                return ChatMessage(role, text_of(item.content))
            case "reasoning":
                return ChatMessage("assistant", "", reasoning=text_of(item.content or item.summary))
            case kind if kind in _CALL_ITEMS:
                return ChatMessage("assistant", "", (item.call(),))
            case kind if kind in _RESULT_ITEMS:
                call_id = item.call_id or item.id or ""
                return ChatMessage("tool", self._result(item), call_id=call_id)
            case "additional_tools" | "configuration_update":
                return None
            # These notes are the user's, as a system message would displace the `system` setting.
            case "current_time_reminder" if item.current_time:
                return ChatMessage("user", f"[The current time is {item.current_time}.]")
            case "compaction":
                self._dropped.append("the encrypted summary in a `compaction` item")
                return ChatMessage("user", _COMPACTION_NOTE)
            case "item_reference" | None if item.id:
                # A reference to an item that is stored has been replaced by that item.
                if not item.id.startswith("rs_"):
                    raise ApiError(
                        f"Item with id {item.id[:80]!r} not found. An `item_reference` needs a "
                        "stored response of the same key that has not expired. With `store` set "
                        "to false, clients send the items themselves.",
                        "input",
                        status=404,
                    )
                self._dropped.append("a reference to earlier reasoning")
                return None
            case kind if kind in _LEFT_OUT_ITEMS:
                self._dropped.append(f"an item of type {kind!r}")
                return None
        raise unsupported(f"An input item of type {str(item.type)[:40]!r}", "input")

    def _result(self, item: _Item) -> str:
        if item.type == "tool_search_output":
            return "\n".join(self._load(item.listed_tools())) or "No tool was found."
        if isinstance(item.output, list):
            return self._transcript.text_of([part.as_part() for part in item.output])
        if item.type == "apply_patch_call_output" and not item.output:
            return item.status or ""
        return self._transcript.text_of(item.output)

    def _load(self, found: list[ResponsesTool]) -> Iterator[str]:
        for fields in found:
            for _, name, _ in fields.flattened(self._dropped):
                yield self._toolbox.load(name.for_model)


def _joined(parts: list[ChatMessage]) -> ChatMessage:
    return ChatMessage(
        "assistant",
        # This API has no images from the assistant.
        "\n".join(filter(None, (as_text(part).content for part in parts))),
        tuple(call for part in parts for call in part.tool_calls),
        reasoning="".join(part.reasoning for part in parts),
    )


class _CacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesBody(CommonFields, kw_only=True):
    input: str | Annotated[list[_Item], Meta(max_length=MAX_SENT_MESSAGES)] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    include: list[str] | None = None
    truncation: Truncation | None = None
    metadata: Json | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: _CacheOptions | None = None
    safety_identifier: str | None = None
    # These are our extensions, which `sdcpd chat` needs.
    stop: StopString | StopStrings | None = None
    keep_alive: float | Word | None = None
    defaults: Literal["ollama"] | None = None

    @property
    def only_warms_cache(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    @property
    def has_origins(self) -> bool:
        return "origins" in (self.include or ())

    def referenced_ids(self) -> list[str]:
        items = self.input if isinstance(self.input, list) else []
        return [item.id for item in items if item.is_reference and item.id]

    @property
    def format(self) -> Json | None:
        return self.text.format if self.text else None

    def read(self, toolbox: Toolbox, dropped: list[str]) -> GenerationRequest:
        if self.input is None or self.input == []:
            raise ApiError("`input` is missing or empty.", "input")
        if _LOGPROBS in (self.include or ()):
            raise unsupported(f"`include` with {_LOGPROBS}", "include")
        items = self._items()
        self._follow_updates(items, toolbox, dropped)
        truncates = self.truncation == "auto"
        chat = Chat(_Reader(toolbox, dropped, truncates).messages(items))
        chat = truncating(chat, "input") if truncates else chat
        choice = tools.openai_tool_choice(self.tool_choice)
        chat = toolbox.offered_in(chat, choice, self.parallel_tool_calls is not False)
        schema = schema_in(self.format, "text")
        # A session makes at least one token, which a request to warm the cache is not sent.
        limit = 1 if self.only_warms_cache else self.limit("max_output_tokens")
        request = self.request(chat, limit, self.stop, schema)
        return replace(request, is_from_ollama=self.defaults == "ollama")

    def _items(self) -> list[_Item]:
        items = [_Item(role="system", content=self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*items, _Item(role="user", content=self.input)]
        return items + (self.input or [])

    def _follow_updates(self, items: list[_Item], toolbox: Toolbox, dropped: list[str]) -> None:
        """Sets the tools, the effort and the format to what they are after the last item."""
        active = ActiveTools(dropped)
        active.define(self.tools or [])
        for item in items:
            if item.type == "additional_tools":
                active.define(item.listed_tools())
            elif item.type == "tool_search_output":
                active.note_found(item.listed_tools())
            elif item.type == "configuration_update":
                update = item.as_update()
                active.update(update.tools or ToolUpdate())
                self.text = update.text or self.text
                if update.reasoning and update.reasoning.effort:
                    self.reasoning = update.reasoning
        active.add_to(toolbox)
