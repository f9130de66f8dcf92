"""Turns a chat's messages into the turns that its template is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from sdcpd.preparer.histories import one_call_a_turn, with_results
from sdcpd.preparer.template_traits import TemplateTraits, template_call, with_reasoning
from sdcpd.prompting.formats.base import DecodedCall, OutputFormat
from sdcpd.prompting.request import ChatMessage, Json, ToolCall, json_object, write_json

# Makes a copy of a JSON value in which no string can become a marker.
Guard = Callable[[Any], Any]

# This ends a small model's loop of calls. After every result, it would stop a needed call too.
_IN_A_LOOP = (
    "\n\nThat is the same result as before. Tell me in a sentence what this means for my request."
)
# A small model that has no other tool left to try tends to make its last call again.
_AFTER_EVERY_TOOL = "\n\nUnless something is still missing, tell me the answer in a sentence."
_EXAMPLE_CALL = DecodedCall("the tool's name", {"a parameter": "its value"}, "a1b2c3d4e")


class _LoopWatch:
    """Notices that a model's calls have stopped bringing anything new.

    A call that is repeated after some other step, as a test is after an edit, is no loop yet.
    """

    def __init__(self) -> None:
        # Each call's name, arguments and result: in this run of calls, and in its last turn.
        self._seen: set[tuple[str, str, str]] = set()
        self._latest: set[tuple[str, str, str]] = set()
        self._was_stale = False

    def is_looping_with(self, calls: Sequence[ToolCall], results: Sequence[ChatMessage]) -> bool:
        """Takes in the next turn's calls, if any, and their results."""
        pairs = zip(calls, results, strict=True)
        outcomes = {(call.name, call.arguments, result.content) for call, result in pairs}
        if not outcomes:
            self._seen.clear()
        is_stale = bool(outcomes) and outcomes <= self._seen
        is_looping = is_stale and (self._was_stale or outcomes <= self._latest)
        self._seen |= outcomes
        self._latest, self._was_stale = outcomes, is_stale
        return is_looping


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
            messages = list(one_call_a_turn(messages))
        described = {each["function"]["name"] for each in definitions}
        turns = list(self._turns(messages, described))
        if definitions:
            turns = _with_instructions(turns, self._describe(definitions))
        return self._with_system_as_shown(turns)

    def _turns(self, messages: Sequence[ChatMessage], described: set[str]) -> Iterator[Json]:
        """Yields each message's turn and its results'. `described` names the tools that we list."""
        watch = _LoopWatch()
        called: set[str] = set()
        for message, results in with_results(messages):
            yield self._turn(message)
            by_id = {call.id: call for call in message.tool_calls}
            calls = [by_id.get(result.call_id, ToolCall("", "", "")) for result in results]
            called = (called | described & {self._guard(c.name) for c in calls}) if calls else set()
            ending = _AFTER_EVERY_TOOL if described and called == described else ""
            if watch.is_looping_with(calls, results):
                ending = _IN_A_LOOP
            for call, result in zip(calls, results, strict=True):
                if self._traits.renders_results:
                    yield self._result_turn(result, call)
                else:
                    name = call.name if len(by_id) > 1 else ""
                    yield self._result_as_text(result, name, ending * (result is results[-1]))

    def _turn(self, message: ChatMessage) -> Json:
        if message.role == "assistant":
            return self._assistant_turn(self._with_reasoning_apart(message))
        if message.role == "tool":
            # Its call was cut from the history, and many templates would refuse or drop it.
            return self._result_as_text(message, "")
        return {"role": message.role, "content": self._guard(message.content)}

    def _result_turn(self, result: ChatMessage, call: ToolCall) -> Json:
        return {
            "role": "tool",
            "content": self._guard(result.content),
            "tool_call_id": self._guard(self._format.template_call_id(result.call_id)),
            "name": self._guard(call.name),
        }

    def _result_as_text(self, result: ChatMessage, name: str, ending: str = "") -> Json:
        """Returns a user's turn that shows a result. `name` tells it from those of other calls."""
        # Small models copy tags around a result into their answer, so it is marked in words.
        tool = f"The tool {self._guard(name)}" if name else "The tool"
        text = f"{tool} returned:\n{self._guard(result.content)}"
        return {"role": "user", "content": text + ending}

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
        would_drop_calls = turn["content"] and self._traits.drops_calls_after_text
        if calls and self._traits.renders_calls and not would_drop_calls:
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
            "Its result then comes back to you. Never repeat a call. Once you have the result that "
            "you need, tell the user the answer in plain text."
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
        is_dropped = self._traits.drops_system_after_result and (
            has_results or turns[-1]["role"] == "assistant"
        )
        if self._traits.shows_system and not is_dropped:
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
