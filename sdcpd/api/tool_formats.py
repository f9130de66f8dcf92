"""How models write a tool call, and which way a chat template teaches."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sdcpd.api.errors import ApiError
from sdcpd.api.request import ChatMessage, Json, Tool, ToolCall
from sdcpd.api.template import ChatTemplate

Parts = tuple[str, ...]  # each may be a single special token of the model


@dataclass(frozen=True)
class ToolFormat:
    """The text around a call's name and arguments."""

    # What tells calls from the text before them. Without one, a call is the whole answer.
    opener: str
    before_name: Parts
    before_arguments: Parts
    after_arguments: Parts
    # Up to the name of a further call; None if the model makes one call at a time.
    before_next_name: Parts | None
    after_last: Parts = ()
    is_native: bool = True

    def write(self, calls: Sequence[ToolCall]) -> str:
        head = self.opener + "".join(self.before_name)
        written = (
            f"{c.name}{''.join(self.before_arguments)}{c.arguments}{''.join(self.after_arguments)}"
            for c in calls
        )
        return head + "".join(self.before_next_name or ()).join(written) + "".join(self.after_last)


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = ToolFormat(
    "<tool_call>",
    ("\n" + _NAME,),
    (_ARGUMENTS,),
    ("}\n", "</tool_call>"),
    ("\n", "<tool_call>", "\n" + _NAME),
)
MISTRAL_LIST = ToolFormat(
    "[TOOL_CALLS]", ("[" + _NAME,), (_ARGUMENTS,), ("}",), (", " + _NAME,), after_last=("]",)
)
MISTRAL = ToolFormat("[TOOL_CALLS]", (), ("[ARGS]",), (), ("[TOOL_CALLS]",))
LLAMA_3 = ToolFormat("", (_NAME,), ('", "parameters": ',), ("}",), None)
GENERIC = replace(HERMES, is_native=False)


def detect_format(template: ChatTemplate) -> ToolFormat:
    """By what the template makes of a call. One that drops the tools has no format of its own."""
    tool = Tool("probe_tool", "probe description", {"type": "object", "properties": {}})
    # Under another name than the tool's, or the list of tools would pass for a call.
    call = ToolCall("id", "probe_call", '{"key": 1}')
    conversation = [
        ChatMessage("user", "Hello"),
        ChatMessage("assistant", "", (call,)),
        ChatMessage("tool", "probe result", call_id="id"),
    ]
    with contextlib.suppress(ApiError):
        text = template.render(native_turns(conversation, HERMES), tools=[definition(tool)])
        for candidate in (HERMES, MISTRAL_LIST, MISTRAL, LLAMA_3):
            head = candidate.opener + "".join(candidate.before_name) + call.name
            tail = "".join(candidate.before_arguments) + call.arguments
            signs = (head, tail, tool.description, "probe result")
            if all(sign in text for sign in signs):
                return candidate
    return GENERIC


def definition(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _short_id(call_id: str) -> str:
    """Mistral's templates take nothing but nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _native_call(call: ToolCall) -> Json:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.arguments  # an answer that was cut short
    function = {"name": call.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def native_turns(messages: Sequence[ChatMessage], tool_format: ToolFormat) -> list[Json]:
    names = {call.id: call.name for message in messages for call in message.tool_calls}

    def turns_of(message: ChatMessage) -> Iterator[Json]:
        turn: Json = {"role": message.role, "content": message.content}
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        if message.role == "tool":
            name = names.get(message.call_id, "")
            turn |= {"tool_call_id": _short_id(message.call_id), "name": name}
        calls = [_native_call(call) for call in message.tool_calls]
        if calls and tool_format.before_next_name is None:
            yield from (turn | {"tool_calls": [call]} for call in calls)
        else:
            yield turn | {"tool_calls": calls} if calls else turn

    return [turn for message in messages for turn in turns_of(message)]


def generic_turns(messages: Sequence[ChatMessage], tools: Sequence[Tool]) -> list[Json]:
    """For a template that knows nothing of tools: they, the calls and the results become text."""
    plain = []
    for message in messages:
        if message.role == "tool":
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            message = ChatMessage("user", result)
        elif message.tool_calls:
            text = "\n".join(filter(None, (message.content, GENERIC.write(message.tool_calls))))
            message = replace(message, content=text, tool_calls=())
        plain.append(message)
    if tools:
        listing = "\n".join(
            json.dumps(definition(t)["function"], ensure_ascii=False) for t in tools
        )
        example = GENERIC.write([ToolCall("", "the tool's name", '{"a parameter": "its value"}')])
        instructions = (
            f"You have these tools:\n{listing}\n\n"
            f"When a tool would help, call it by writing exactly this:\n{example}\n"
            "Its result then comes back to you. When no tool is needed, answer in plain text."
        )
        own = [plain.pop(0).content] if plain and plain[0].role == "system" else []
        plain.insert(0, ChatMessage("system", "\n\n".join([*own, instructions])))
    return native_turns(plain, GENERIC)
