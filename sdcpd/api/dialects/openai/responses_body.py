"""The body of a request to /v1/responses."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from sdcpd.api.dialects.common import client_tools, tools
from sdcpd.api.dialects.common.constraints import schema_in
from sdcpd.api.dialects.common.fields import CommonFields, Limit
from sdcpd.api.dialects.common.tools import ClientName, Toolbox, ToolFields
from sdcpd.api.dialects.common.transcript import MAX_MESSAGES, ChatTranscript, Part
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Json, Tool, ToolCall

_LOGPROBS = "message.output_text.logprobs"
_CALLS = [f"{kind}_call" for kind in ("function", "custom_tool", *client_tools.OPENAI)]
_CALL_ITEMS = (*_CALLS, "tool_search_call")
_RESULT_ITEMS = (*(f"{call}_output" for call in _CALLS), "tool_search_output")
# What OpenAI's servers did in an earlier turn. The answers that came of it are items of their own.
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


class ResponsesTool(ToolFields, kw_only=True):
    """A tool of any type in the Responses API, or a namespace of them."""

    type: str
    tools: "list[ResponsesTool] | None" = None
    execution: str | None = None
    environment: Json | None = None

    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell":
            return (self.environment or {}).get("type") in (None, "local")
        return self.type in ("function", "custom", "namespace", *client_tools.OPENAI)

    def flattened(self, dropped: list[str]) -> Iterator[tuple[Tool, ClientName, bool]]:
        """Yields each tool in this one, the client's name for it, and whether it is deferred."""
        if not self.is_run_by_client():
            dropped.append(tools.left_out_tool(self.type))
        elif self.type == "namespace":
            # What is said about the group is said once, with its first tool.
            introduction = self.description
            for member in self.tools or ():
                for tool, name, is_deferred in member.flattened(dropped):
                    description = "\n\n".join(filter(None, (introduction, tool.description)))
                    introduction = None
                    name = replace(name, namespace=self.name)
                    yield replace(tool, description=description), name, is_deferred
        elif self.type in ("function", "custom"):
            tool = self.function() if self.type == "function" else self.custom(dropped)
            yield tool, ClientName(tool.name, self.type), bool(self.defer_loading)
        else:
            tool = client_tools.OPENAI.get(self.type) or self.function()
            yield tool, ClientName(self.type, self.type), False

    def echoed(self) -> Json:
        members: Json = msgspec.to_builtins(self)
        if self.type == "function":
            return dict.fromkeys(("description", "parameters", "strict")) | members
        return members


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
    output: str | list[_ShellOutput] | None = None
    status: str | None = None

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
    """Reads the input's items in order. Some bring tools, and several may make up one turn."""

    def __init__(self, toolbox: Toolbox, dropped: list[str]) -> None:
        self._toolbox = toolbox
        self._dropped = dropped
        self._transcript = ChatTranscript("input", toolbox, dropped)

    def messages(self, items: list[_Item]) -> tuple[ChatMessage, ...]:
        for item in items:
            if message := self._read(item):
                self._transcript.add(message)
        turns: list[ChatMessage] = []
        for message in self._transcript.messages():
            if turns and turns[-1].role == message.role == "assistant":
                message = _joined(turns.pop(), message)
            turns.append(message)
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
            case "additional_tools":
                return None
            case "item_reference" | None if item.id:
                if not item.id.startswith("rs_"):
                    raise ApiError(
                        "Items are not stored here, so an `item_reference` cannot be followed. "
                        "Set `store` to false, and send the items themselves.",
                        "input",
                        code="unsupported_parameter",
                    )
                self._dropped.append("a reference to earlier reasoning")
                return None
            case kind if kind in _HOSTED_ITEMS:
                self._dropped.append(f"an item of type {kind!r}")
                return None
        raise unsupported(f"An input item of type {str(item.type)[:40]!r}", "input")

    def _result(self, item: _Item) -> str:
        if item.type == "tool_search_output":
            return "\n".join(self._load(item.listed_tools())) or "No tool was found."
        if isinstance(item.output, list):
            return self._transcript.text_of([part.as_part() for part in item.output])
        if item.type == "apply_patch_call_output":
            return item.output or item.status or ""
        return item.output or ""

    def _load(self, found: list[ResponsesTool]) -> Iterator[str]:
        for fields in found:
            for tool, name, _ in fields.flattened(self._dropped):
                if name.for_model not in self._toolbox.client_names:
                    self._toolbox.add(tool, name, is_deferred=True)
                yield self._toolbox.load(name.for_model)


def _joined(earlier: ChatMessage, later: ChatMessage) -> ChatMessage:
    return ChatMessage(
        "assistant",
        "\n".join(filter(None, (earlier.content, later.content))),
        earlier.tool_calls + later.tool_calls,
        reasoning=earlier.reasoning + later.reasoning,
    )


class _Text(Struct):
    format: Json | None = None


class ResponsesBody(CommonFields, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    include: list[str] | None = None
    truncation: str | None = None
    metadata: Json | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def format(self) -> Json | None:
        return self.text.format if self.text else None

    def read(self, toolbox: Toolbox, dropped: list[str]) -> GenerationRequest:
        if _LOGPROBS in (self.include or ()):
            raise unsupported(f"`include` with {_LOGPROBS}", "include")
        if self.truncation == "auto":
            dropped.append("`truncation`, since a prompt is never shortened")
        items = self._items()
        self._gather_tools(items, toolbox, dropped)
        chat = Chat(_Reader(toolbox, dropped).messages(items))
        choice = tools.openai_tool_choice(self.tool_choice)
        chat = toolbox.offered_in(chat, choice, self.parallel_tool_calls is not False)
        schema = schema_in(self.format, "text")
        return self.request(chat, self.limit("max_output_tokens"), schema=schema)

    def _items(self) -> list[_Item]:
        items = [_Item(role="system", content=self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*items, _Item(role="user", content=self.input)]
        return items + self.input

    def _gather_tools(self, items: list[_Item], toolbox: Toolbox, dropped: list[str]) -> None:
        given = list(self.tools or ())
        for item in items:
            if item.type == "additional_tools":
                given += item.listed_tools()
        # Without a search that the client runs, nothing would ever load a deferred tool.
        can_defer = any(tool.type == "tool_search" and tool.is_run_by_client() for tool in given)
        # A later definition of a tool replaces an earlier one.
        latest = {
            name: (tool, is_deferred)
            for fields in given
            for tool, name, is_deferred in fields.flattened(dropped)
        }
        for name, (tool, is_deferred) in latest.items():
            toolbox.add(tool, name, can_defer and is_deferred)
