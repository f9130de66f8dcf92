"""Mistral's three generations of calls. The older two have the model write each call's id."""

import hashlib
import re
from dataclasses import dataclass

from sdcpd.prompting.formats.base import AnswerForm, DecodedCall
from sdcpd.prompting.formats.json_calls import BEFORE_NAME, JsonCalls, arguments_rule, copy_object
from sdcpd.prompting.formats.lark import LarkWriter, literal
from sdcpd.prompting.formats.stream import OutputEnded, OutputStream, Parsing
from sdcpd.prompting.request import write_json
from sdcpd.prompting.schemas.enforcing import Arguments

# Mistral's templates take no other ids than these.
_ID_LENGTH = 9
_ID = f"[A-Za-z0-9]{{{_ID_LENGTH}}}"


@dataclass(frozen=True, kw_only=True)
class MistralCalls(JsonCalls):
    """Calls written as `[TOOL_CALLS]name[ARGS]{...}`."""

    opener: str = "[TOOL_CALLS]"
    before_arguments: str = "[ARGS]"
    after_arguments: str = ""
    between_calls: str | None = "[TOOL_CALLS]"

    def template_call_id(self, call_id: str) -> str:
        """Returns an id of nine letters and digits, the only kind that the templates take.

        If the client's id ends in the one that the model wrote, it is that, so the KV is reused.
        """
        ending = call_id.rpartition("_")[2]
        if re.fullmatch(_ID, ending):
            return ending
        return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]


@dataclass(frozen=True, kw_only=True)
class MistralCallsWithIds(MistralCalls):
    """Calls written as `[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}`."""

    before_id: str = "[CALL_ID]"

    def write_call(self, call: DecodedCall) -> str:
        head = call.name + self.before_id + call.id
        return head + self.before_arguments + write_json(call.arguments)

    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        head = f"{literal(name)} {lark.mark(self.before_id)} /{_ID}/"
        return f"{head} {lark.mark(self.before_arguments)} {arguments_rule(lark, arguments)}"

    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        name, _ = yield from stream.take_until(self.before_id)
        call_id, _ = yield from stream.take_until(self.before_arguments)
        stream.emit_call(name, call_id)
        yield from copy_object(stream, stream.emit_json)


@dataclass(frozen=True, kw_only=True)
class MistralListWithIds(MistralCalls):
    """Calls written as `[TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}]`."""

    before_id: str = ', "id": "'
    after_id: str = '"}'

    def write_call(self, call: DecodedCall) -> str:
        return super().write_call(call) + self.before_id + call.id + self.after_id

    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        tail = f"{lark.mark(self.before_id)} /{_ID}/ {lark.mark(self.after_id)}"
        return f"{super().call_rule(lark, name, arguments)} {tail}"

    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        """Reads a whole call before emitting it: clients need the id first, and it comes last."""
        name, _ = yield from stream.take_until(self.before_arguments)
        parts: list[str] = []
        try:
            yield from copy_object(stream, parts.append)
            yield from stream.skip(self.before_id)
            call_id, _ = yield from stream.take_until(self.after_id)
        except OutputEnded:
            call_id = ""
        stream.emit_call(name, call_id)
        stream.emit_json("".join(parts))


MISTRAL = MistralCalls(name="mistral")
MISTRAL_WITH_IDS = MistralCallsWithIds(name="mistral-ids")
MISTRAL_LIST = MistralCalls(
    name="mistral-list",
    before_name="\n[" + BEFORE_NAME,
    before_arguments='", "arguments": ',
    after_arguments="}",
    between_calls=", " + BEFORE_NAME,
    closer="]",
)
MISTRAL_LIST_WITH_IDS = MistralListWithIds(
    name="mistral-list",
    before_name=MISTRAL_LIST.before_name,
    before_arguments=MISTRAL_LIST.before_arguments,
    between_calls=MISTRAL_LIST.between_calls,
    closer=MISTRAL_LIST.closer,
)
