"""Every spelling by which clients turn reasoning on or off, or bound it. All routes take all."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from sdcpd.api.dialects.common.sampling import SamplingFields
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Chat, Json

# 0 turns reasoning off, and -1 sets no bound.
Budget = Annotated[int, Meta(ge=-1)]
Word = Annotated[str, Meta(max_length=40)]

_OFF = ("none", "off", "disable", "disabled", "false")
_ON = ("on", "enabled", "true")
# With these the model may reason, and decides itself whether to.
_OPTIONAL = ("adaptive", "between_tools")
_UNSAID = ("", "auto", "default")

T = TypeVar("T")


class ReasoningObject(Struct):
    """Anthropic's `thinking`, and the `reasoning` of Responses and of OpenRouter."""

    type: Word | None = None
    enabled: bool | None = None
    effort: Word | None = None
    summary: Word | None = None
    budget_tokens: Budget | None = None
    max_tokens: Budget | None = None


class ReasoningFields(SamplingFields, kw_only=True):
    chat_template_kwargs: Json | None = None
    thinking: ReasoningObject | bool | Word | None = None
    reasoning: ReasoningObject | bool | Word | None = None
    think: bool | Word | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Word | None = None
    reasoning_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    thinking_token_budget: Budget | None = None

    def with_reasoning(self, chat: Chat) -> Chat:
        """Returns `chat` with the template's arguments, and whatever is said here of reasoning."""
        arguments = dict(self.chat_template_kwargs or {})
        if taken := {"messages", "tools", "self"} & arguments.keys():
            message = f"`chat_template_kwargs` may not set {min(taken)}."
            raise ApiError(message, "chat_template_kwargs")
        words = self._words(arguments)
        if arguments.get("reasoning_effort") == "none":
            del arguments["reasoning_effort"]  # some templates would print it, and others refuse it
        chat = replace(
            chat,
            template_arguments=chat.template_arguments | arguments,
            reasoning_effort=_first(map(_effort, words)) or chat.reasoning_effort,
        )
        budget = _first(self._budgets())
        if budget is not None and budget > 0:
            words.append(_OPTIONAL[0])
            chat = replace(chat, reasoning_budget=budget)
        if budget == -1:
            chat = replace(chat, declines_budget=True)
        if budget == 0:
            return replace(chat, thinking=False)
        if words:
            is_on = words[0] not in _OFF
            return replace(chat, thinking=is_on, may_skip_thinking=words[0] in _OPTIONAL)
        return chat

    def _objects(self) -> list[ReasoningObject]:
        given = (self.thinking, self.reasoning)
        return [each for each in given if isinstance(each, ReasoningObject)]

    def _words(self, template_arguments: Json) -> list[str]:
        """Returns all that is said of reasoning, the deciding word first. Switches beat efforts."""
        objects = self._objects()
        said = [
            template_arguments.get("enable_thinking"),
            template_arguments.get("thinking"),
            self.enable_thinking,
            *(each.enabled for each in objects),
            *(each.type for each in objects),
            self.think,
            self.thinking,
            self.reasoning,
            template_arguments.get("reasoning_effort"),
            self.reasoning_effort,
            *(each.effort for each in objects),
        ]
        words = [str(word).lower() for word in said if isinstance(word, bool | str)]
        return [word for word in words if word not in _UNSAID]

    def _budgets(self) -> list[int | None]:
        return [
            *(each.budget_tokens for each in self._objects()),
            *(each.max_tokens for each in self._objects()),
            self.reasoning_budget_tokens,
            self.reasoning_budget,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.thinking_budget,
        ]


def _effort(word: str) -> str | None:
    return None if word in (*_OFF, *_ON, *_OPTIONAL) else word


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
