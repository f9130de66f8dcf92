"""Turns a chat's messages into the turns that its template is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sdcpd.preparer.template_traits import TemplateTraits, template_call, with_reasoning
from sdcpd.prompting.formats.base import DecodedCall, OutputFormat
from sdcpd.prompting.request import ChatMessage, Json, ToolCall, json_object, write_json

# Makes a copy of a JSON value in which no string can become a marker.
Guard = Callable[[Any], Any]

RESULT_OPENER = "<tool_response>"
RESULT_CLOSER = "</tool_response>"
_EXAMPLE_CALL = DecodedCall("the tool's name", {"a parameter": "its value"}, "a1b2c3d4e")


class TurnWriter:
    """Leaves to the template all that it can do, and writes the rest into the turns' text.

    Whatever comes from the request passes through `guard`, and only the marks added here do not.
    """

    def __init__(self, traits: TemplateTraits, guard: Guard) -> None:
        self._traits = traits
        self._format: OutputFormat = traits.format
        self._guard = guard

    def write(self, messages: Sequence[ChatMessage], definitions: Sequence[Json]) -> list[Json]:
        """Returns the turns. `definitions` are guarded tools that the template cannot list."""
        if self._format.between_calls is None:
            messages = list(_one_call_a_turn(messages))
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = [self._turn(message, names) for message in messages]
        if definitions:
            turns = _with_instructions(turns, self._describe(definitions))
        return self._with_system_as_shown(turns)

    def _turn(self, message: ChatMessage, names: dict[str, str]) -> Json:
        if message.role == "assistant":
            return self._assistant_turn(self._with_reasoning_apart(message))
        content = self._guard(message.content)
        if message.role != "tool":
            return {"role": message.role, "content": content}
        if not self._traits.renders_results:
            return {"role": "user", "content": f"{RESULT_OPENER}\n{content}\n{RESULT_CLOSER}"}
        return {
            "role": "tool",
            "content": content,
            "tool_call_id": self._guard(self._format.template_call_id(message.call_id)),
            "name": self._guard(names.get(message.call_id, "")),
        }

    def _with_reasoning_apart(self, message: ChatMessage) -> ChatMessage:
        """Moves into `reasoning` a past thought that a client has sent back inside the text."""
        marks = self._format.reasoning
        text = message.content.lstrip()
        if marks is None or not text.startswith(marks.opener):
            return message
        thought, is_closed, answer = text.removeprefix(marks.opener).partition(marks.closer)
        if not is_closed:
            return message
        answer = answer.lstrip("\r\n").removeprefix(marks.answer_opener)
        return replace(message, content=answer, reasoning=message.reasoning or thought.strip())

    def _assistant_turn(self, message: ChatMessage) -> Json:
        turn: Json = {"role": "assistant", "content": self._guard(message.content)}
        calls = [self._call(call) for call in message.tool_calls]
        if calls and self._traits.renders_calls:
            turn["tool_calls"] = list(map(template_call, calls))
        elif calls:
            gap = self._format.gap_before_calls if turn["content"] else ""
            turn["content"] += gap + self._format.write_calls(calls)
        if self._traits.reasoning_field and (message.reasoning or self._traits.needs_reasoning):
            reasoning = self._guard(message.reasoning)
            turn = with_reasoning(turn, reasoning, self._traits.reasoning_field)
        return self._format.adjusted_turn(turn)

    def _call(self, call: ToolCall) -> DecodedCall:
        if (arguments := json_object(call.arguments or "{}")) is None:
            # A call that was cut short stays in the history, and templates take only objects.
            arguments = {"raw_arguments": call.arguments}
        call_id = self._format.template_call_id(call.id)
        return DecodedCall(self._guard(call.name), self._guard(arguments), self._guard(call_id))

    def _describe(self, definitions: Sequence[Json]) -> str:
        listing = "\n".join(write_json(each["function"]) for each in definitions)
        return (
            f"You have these tools:\n{listing}\n\n"
            "When a tool would help, call it by writing exactly this:\n"
            f"{self._format.write_calls([_EXAMPLE_CALL])}\n"
            "Its result then comes back to you. When no tool is needed, answer in plain text."
        )

    def _with_system_as_shown(self, turns: list[Json]) -> list[Json]:
        """Joins system messages, or makes them the user's, where the template would lose them.

        Many templates refuse or drop a second system message, and some have no such role.
        """
        if self._traits.shows_late_system:
            return turns
        leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
        # A late one stays in its place, so that the KV of what comes before it can be reused.
        rest = [_as_user(turn) for turn in turns[len(leading) :]]
        if not leading:
            return rest
        instructions = "\n\n".join(turn["content"] for turn in leading)
        has_results = any(turn["role"] == "tool" for turn in rest)
        if self._traits.shows_system and not (
            has_results and self._traits.drops_system_after_result
        ):
            return [{"role": "system", "content": instructions}, *rest]
        if rest and rest[0]["role"] == "user":
            instructions += "\n" + rest.pop(0)["content"]
        return [{"role": "user", "content": instructions}, *rest]


def _as_user(turn: Json) -> Json:
    return turn | {"role": "user"} if turn["role"] == "system" else turn


def _with_instructions(turns: list[Json], instructions: str) -> list[Json]:
    if turns and turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]
    return [{"role": "system", "content": instructions}, *turns]


def _one_call_a_turn(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each call a turn, and its result the next, since such templates pair them by place."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.tool_calls) <= 1:
            yield message
            continue
        results: dict[str, list[ChatMessage]] = {}
        while position < len(messages) and messages[position].role == "tool":
            results.setdefault(messages[position].call_id, []).append(messages[position])
            position += 1
        for call in message.tool_calls:
            yield replace(message, tool_calls=(call,))
            yield from results.pop(call.id, ())
            message = ChatMessage("assistant", "")
        for unmatched in results.values():
            yield from unmatched


def alternating(turns: Sequence[Json]) -> list[Json]:
    """Joins turns, for templates that insist that the user and the assistant alternate.

    Neighbouring turns of one speaker are joined, and a user's text joins a result just before it.
    """
    groups: list[list[Json]] = []
    for turn in turns:
        if groups and _may_join(groups[-1][-1], turn):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [_joined(group) if len(group) > 1 else group[0] for group in groups]


def _may_join(earlier: Json, later: Json) -> bool:
    if "tool_calls" in earlier or later["role"] == "tool":
        return False
    if not (isinstance(earlier["content"], str) and isinstance(later["content"], str)):
        return False
    roles = (earlier["role"], later["role"])
    return bool(roles[0] == roles[1] or roles == ("tool", "user"))


def _joined(group: list[Json]) -> Json:
    content = "\n\n".join(turn["content"] for turn in group if turn["content"])
    return group[-1] | group[0] | {"content": content}
