"""Reshapes a conversation for a template that would refuse or lose a part of it.

Clients cut a long history at any message, keep a call that the user broke off, and open with the
assistant's greeting. Nothing here leaves out a word that the user or a tool wrote.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from sdcpd.prompting.request import ChatMessage, Json

OPENING = "[The conversation begins here.]"
NO_RESULT = "[This call gave no result.]"


def results_after_calls(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Moves each result up behind the latest call with its id, past any message between them."""
    groups: list[list[ChatMessage]] = []
    by_call_id: dict[str, list[ChatMessage]] = {}
    for message in messages:
        if message.role == "tool" and groups:
            by_call_id.get(message.call_id, groups[-1]).append(message)
        else:
            groups.append([message])
            by_call_id |= {call.id: groups[-1] for call in message.tool_calls}
    return [message for group in groups for message in group]


def with_results(
    messages: Sequence[ChatMessage],
) -> Iterator[tuple[ChatMessage, list[ChatMessage]]]:
    """Yields each message with the results that follow it, which are none unless it has calls."""
    position = 0
    while position < len(messages):
        message, start = messages[position], position + 1
        position = start
        while message.tool_calls and position < len(messages) and messages[position].role == "tool":
            position += 1
        yield message, list(messages[start:position])


def one_call_a_turn(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each call a turn, and its result the next, since such templates pair them by place."""
    for message, following in with_results(messages):
        if len(message.tool_calls) <= 1:
            yield from (message, *following)
            continue
        results: dict[str, list[ChatMessage]] = {}
        for result in following:
            results.setdefault(result.call_id, []).append(result)
        for call in message.tool_calls:
            yield replace(message, tool_calls=(call,))
            yield from results.pop(call.id, ())
            message = ChatMessage("assistant", "")
        for unmatched in results.values():
            yield from unmatched


def opened_by_user(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Puts in a message from the user, if the assistant would speak first or nobody would."""
    instructions = list(takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(instructions) :]
    opening = [] if rest and rest[0].role != "assistant" else [ChatMessage("user", OPENING)]
    return [*instructions, *opening, *rest]


def without_gaps(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives every call a result, and leaves out the answers that are empty."""
    for message, results in with_results(messages):
        if message.role != "assistant" or message.content.strip() or message.tool_calls:
            yield from (message, *results)
        answered = {result.call_id for result in results}
        unanswered = [call for call in message.tool_calls if call.id not in answered]
        # A result may lack its call's id, so it is their number that says how many are missing.
        num_missing = len(message.tool_calls) - len(results)
        for call in unanswered[-num_missing:] if num_missing > 0 else ():
            yield ChatMessage("tool", NO_RESULT, call_id=call.id)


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
