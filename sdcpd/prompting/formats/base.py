"""What all output formats share: reasoning, then text, then a run of calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

from sdcpd.prompting.formats.lark import LINE_BREAKS, LarkWriter, one_of
from sdcpd.prompting.formats.reasoning import ReasoningMarks
from sdcpd.prompting.formats.stream import OutputStream, Parsing
from sdcpd.prompting.request import Json
from sdcpd.prompting.schemas.enforcing import Arguments

# The JSON types that each listed argument of a tool may have.
ArgumentTypes = Mapping[str, frozenset[str]]
# The key there for the arguments that a schema allows without listing them.
OTHER_ARGUMENTS = ""


@dataclass(frozen=True)
class DecodedCall:
    """A `ToolCall` with its arguments decoded from JSON, as a format or a template takes it."""

    name: str
    arguments: Json
    id: str = ""


class Start(Enum):
    """Where the prompt leaves the model."""

    BEFORE_THOUGHT = auto()
    IN_THOUGHT = auto()
    AFTER_THOUGHT = auto()
    IN_TEXT = auto()


@dataclass(frozen=True)
class AnswerForm:
    """What one request lets its answer be."""

    start: Start = Start.IN_TEXT
    # The most tokens that the thought may have. With 0, one that is opened is closed at once.
    reasoning_budget: int | None = None
    # Whether the text must follow a schema or a grammar.
    is_structured: bool = False
    # The tools that may be called, by name.
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    must_call: bool = False
    may_call_several: bool = True


@dataclass(frozen=True, kw_only=True)
class OutputFormat(ABC):
    """One family's way of writing an answer.

    Whatever its grammar allows, its parser reads as calls to the offered tools with JSON arguments.

    Its text fields are marks, each of which may hold special tokens of the model. A line break in a
    mark stands for whatever white space a template has there, which `fitted_to` finds out.
    """

    name: str
    reasoning: ReasoningMarks | None = None
    # What tells calls from the text before them. Without one, a call is the whole answer.
    opener: str
    before_name: str = ""
    # From the end of a call to the name of the next. None if the model makes one call at a time.
    between_calls: str | None
    closer: str = ""
    # Between the text and the calls of a past turn, where it is not the template that writes them.
    gap_before_calls: str = ""
    # A template that renders no calls is of this format if its source holds all of these.
    signs: tuple[str, ...] = ()

    @abstractmethod
    def write_call(self, call: DecodedCall) -> str:
        """Writes one call, from its name on."""

    @abstractmethod
    def call_rule(self, lark: LarkWriter, name: str, arguments: Arguments) -> str:
        """Returns an expression for what `write_call` writes for one tool."""

    @abstractmethod
    def parse_call(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        """Reads what `write_call` writes."""

    def marks(self) -> Iterator[str]:
        """Yields every text in which the format may have a special token."""
        for key, value in vars(self).items():
            if isinstance(value, str) and key != "name":
                yield value
        if self.reasoning:
            yield from astuple(self.reasoning)

    def template_call_id(self, call_id: str) -> str:
        """Returns a client's id for a call in the form that this format's templates take."""
        return call_id

    def adjusted_turn(self, turn: Json) -> Json:
        """Lets a format mend an assistant's turn that its templates would refuse."""
        return turn

    def finished_prompt(self, prompt: str, opens_turn: bool) -> str:
        """Lets a format mend an ending that its templates are known to get wrong."""
        return prompt

    def write_calls(self, calls: Sequence[DecodedCall]) -> str:
        written = (self.between_calls or "").join(map(self.write_call, calls))
        return self.opener + self.before_name + written + self.closer

    def fitted_to(self, rendered: str, calls: Sequence[DecodedCall]) -> Self | None:
        """Returns this format with the white space of a template that has `rendered` the `calls`.

        Returns None if the template writes them in any other way.
        """
        elastic = {key: text for key, text in vars(self).items() if "\n" in str(text)}
        elastic.pop("signs", None)
        slots: dict[str, Any] = {key: f"\0{key}\0" for key in elastic}
        parts = replace(self, **slots).write_calls(calls).split("\0")
        pattern = ""
        for index, part in enumerate(parts):
            if index % 2 == 0:
                pattern += re.escape(part)
            elif part in parts[1:index:2]:
                pattern += f"(?P={part})"
            else:
                lines = map(re.escape, elastic[part].split("\n"))
                pattern += f"(?P<{part}>" + r"\s*".join(lines) + ")"
        match = re.search(pattern, rendered)
        found: dict[str, Any] = match.groupdict() if match else {}
        return replace(self, **found) if match else None

    def start_rule(
        self, lark: LarkWriter, form: AnswerForm, text: str | None, call: str | None
    ) -> str:
        """Returns an expression for a whole answer.

        `text` is the expression for structured text, and `call` that for a call to any tool.
        """
        answers = []
        if call:
            answers.append(f"{self._calls_opening(lark, form)} {self._calls(lark, form, call)}")
        if not form.must_call:
            answers.append(self._text_rule(lark, form, text))
        answer = lark.rule(one_of(answers))
        if form.start is Start.IN_TEXT or self.reasoning is None:
            return answer
        after_thought = f"{lark.terminal(LINE_BREAKS)} {answer}"
        if form.start is Start.AFTER_THOUGHT:
            return after_thought
        thought = lark.thought(self.reasoning.closer, form.reasoning_budget)
        if form.start is Start.IN_THOUGHT:
            return f"{thought} {after_thought}"
        lead = f"({lark.mark(self.reasoning.lead)})?" if self.reasoning.lead else ""
        opening = lark.opening(self.reasoning.opener)
        return f"{lead} ({opening} {thought} {after_thought} | {answer})"

    def _reserved_marks(self, form: AnswerForm) -> list[str]:
        marks = [self.opener] if form.tools else []
        if self.reasoning and form.start is Start.BEFORE_THOUGHT:
            marks.append(self.reasoning.opener)
        return marks

    def _answer_opening(self, lark: LarkWriter, form: AnswerForm) -> str:
        if self.reasoning and self.reasoning.answer_opener and form.start is not Start.IN_TEXT:
            return f"({lark.opening(self.reasoning.answer_opener)})?"
        return ""

    def _text_rule(self, lark: LarkWriter, form: AnswerForm, text: str | None) -> str:
        body = text or lark.free_text(self._reserved_marks(form))
        return f"{self._answer_opening(lark, form)} {body}"

    def _calls_opening(self, lark: LarkWriter, form: AnswerForm) -> str:
        """Returns an expression for an answer up to the name of its first call."""
        if form.must_call or form.is_structured:
            opening = lark.mark(self.opener + self.before_name)
        elif self.opener:
            text = lark.free_text(self._reserved_marks(form), then=self.opener)
            opening = f"{text} {lark.mark(self.before_name)}"
        else:
            opening = lark.opening(self.before_name)
        return f"{self._answer_opening(lark, form)} {opening}"

    def _calls(self, lark: LarkWriter, form: AnswerForm, call: str) -> str:
        if self.between_calls is None or not form.may_call_several:
            return f"{call} {lark.mark(self.closer)}"
        return f"{call} ({lark.mark(self.between_calls)} {call})* {lark.mark(self.closer)}"

    def parse(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        """Reads a whole answer."""
        hidden = yield from self._parse_up_to_text(stream, form)
        if form.tools and (form.is_structured or not self.opener):
            # A string in JSON may spell the opener, so here only the very start counts.
            if (yield from stream.skip_opening(self.opener + self.before_name)):
                yield from self._parse_calls(stream, form)
                return
            openers = []
        else:
            openers = [self.opener] if form.tools else []
        while (yield from stream.emit_until("text", *openers, *hidden)) in hidden:
            pass
        yield from stream.skip(self.before_name)
        yield from self._parse_calls(stream, form)

    def _parse_up_to_text(self, stream: OutputStream, form: AnswerForm) -> Parsing[list[str]]:
        """Reads any thought and the text's opener, and returns the marks to clear the text of."""
        marks = self.reasoning
        if marks is None:
            return []
        is_thinking = form.start is Start.IN_THOUGHT
        if form.start is Start.BEFORE_THOUGHT:
            yield from stream.skip(marks.lead)
            is_thinking = yield from stream.skip_opening(marks.opener)
        if is_thinking:
            yield from stream.skip_space()
            yield from stream.emit_until("reasoning", marks.closer)
        if is_thinking or form.start is Start.AFTER_THOUGHT:
            # Spaces at the start of the text may be the indentation of code.
            yield from stream.skip_space("\r\n")
        is_wrapped = form.start is not Start.BEFORE_THOUGHT
        if marks.answer_opener and form.start is not Start.IN_TEXT:
            is_wrapped |= yield from stream.skip_opening(marks.answer_opener)
        return [marks.answer_closer] if is_wrapped and marks.answer_closer else []

    def _parse_calls(self, stream: OutputStream, form: AnswerForm) -> Parsing[None]:
        yield from self.parse_call(stream, form)
        while self.between_calls is not None and (yield from stream.skip(self.between_calls)):
            yield from self.parse_call(stream, form)
