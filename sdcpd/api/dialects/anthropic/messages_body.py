"""The body of a request to /v1/messages."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sdcpd.api.dialects.common import client_tools, tools
from sdcpd.api.dialects.common.constraints import schema_in
from sdcpd.api.dialects.common.fields import CommonFields, Limit, StopStrings
from sdcpd.api.dialects.common.reasoning import Word
from sdcpd.api.dialects.common.tools import ClientName, Toolbox, ToolChoice, ToolFields
from sdcpd.api.dialects.common.transcript import MAX_MESSAGES, ChatTranscript, Part
from sdcpd.api_errors import ApiError
from sdcpd.prompting.images import as_text
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Json, Tool, ToolCall


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Part]

    def add_to(self, transcript: ChatTranscript) -> None:
        blocks = [Part("text", self.content)] if isinstance(self.content, str) else self.content
        for result in (block for block in blocks if block.type == "tool_result"):
            text = transcript.text_of(result.content)
            text = f"Error: {text}" if result.is_error else text
            transcript.add(ChatMessage("tool", text, call_id=result.tool_use_id or ""))
        own = [block for block in blocks if block.type != "tool_result"]
        if not own:
            return
        uses = [block for block in own if block.type == "tool_use"]
        calls = tuple(ToolCall.of(use.id, use.name or "", use.input) for use in uses)
        shown = [b for b in own if b.type != "tool_use" and (b.text != "" or b.is_image)]
        text = transcript.text_of(shown)
        transcript.add(ChatMessage(self.role, text, calls, reasoning=transcript.reasoning_in(own)))


class _Tool(ToolFields, kw_only=True):
    type: str | None = None
    input_schema: Json | None = None

    def read(self) -> Tool | None:
        """Returns the tool, or None for one that only Anthropic's servers or models could use."""
        if self.input_schema is not None:
            return replace(self.function(), parameters=self.input_schema)
        if self.type in (None, "custom"):
            return self.function()
        return client_tools.ANTHROPIC.get(str(self.type).rpartition("_")[0])


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def read(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice((self.name or "",), is_required=True)
        return ToolChoice(() if self.type == "none" else None, is_required=self.type == "any")


class _OutputConfig(Struct):
    format: Json | None = None
    effort: Word | None = None


class MessagesBody(CommonFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Part] | None = None
    max_tokens: Limit | None = None
    stop_sequences: StopStrings | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None

    def read(self, dropped: list[str]) -> GenerationRequest:
        toolbox = self._toolbox(dropped)
        messages = self._messages(ChatTranscript("messages", toolbox, dropped))
        # In this API, a last turn of the assistant is the start of the answer.
        is_begun = messages[-1].role == "assistant" and not messages[-1].tool_calls
        answer_start = as_text(messages.pop()).content if is_begun else ""
        output = self.output_config or _OutputConfig()
        chat = Chat(
            tuple(messages),
            answer_start=answer_start,
            # Its clients take the first block for the text unless they have asked for thinking.
            thinking=False,
            reasoning_effort=None if output.effort == "none" else output.effort,
        )
        choice = self.tool_choice or _ToolChoice("auto")
        chat = toolbox.offered_in(chat, choice.read(), not choice.disable_parallel_tool_use)
        schema = schema_in(output.format or self.output_format, "output_config")
        # A limit of 0 only warms the cache. A session makes at least one token, which is not sent.
        limit = 1 if self.max_tokens == 0 else self.limit("max_tokens")
        return self.request(chat, limit, self.stop_sequences, schema)

    def _toolbox(self, dropped: list[str]) -> Toolbox:
        toolbox = Toolbox()
        given = self.tools or ()
        # If the client counts on the server's search, nothing would ever load a deferred tool.
        can_defer = not any(str(fields.type).startswith("tool_search_tool") for fields in given)
        for fields in given:
            if tool := fields.read():
                is_deferred = can_defer and bool(fields.defer_loading)
                toolbox.add(tool, ClientName(fields.name or ""), is_deferred)
            else:
                dropped.append(tools.left_out_tool(fields.type))
        return toolbox

    def _messages(self, transcript: ChatTranscript) -> list[ChatMessage]:
        if system := transcript.text_of(self.system):
            transcript.add(ChatMessage("system", system))
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        if not messages:
            raise ApiError("The messages are empty.", "messages")
        return messages
