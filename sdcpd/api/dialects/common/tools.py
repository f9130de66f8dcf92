"""The tools of a request. The model sees each as a plain function, whatever its kind in the API."""

import re
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Chat, Json, Tool, json_object, write_json

MAX_TOOLS = 512
# The namespace of tools that have none.
DEFAULT_NAMESPACE = "functions"

_TOOL_NAME = re.compile(r"[\w.:/ -]{1,256}")


class ToolFields(Struct, kw_only=True, omit_defaults=True):
    """A function, or a custom tool, whose input is free text."""

    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    defer_loading: bool | None = None

    def function(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name or "", self.description or "", parameters, bool(self.strict))

    def custom(self, dropped: list[str]) -> Tool:
        """Returns a custom tool as a function, whose one argument is the text."""
        text: Json = {"type": "string"}
        nested = (self.format or {}).get("grammar")
        grammar = nested if isinstance(nested, dict) else self.format or {}
        if definition := grammar.get("definition"):
            if grammar.get("syntax") == "regex":
                text["pattern"] = f"^(?:{definition})$"
            else:
                text["description"] = f"Text that follows this Lark grammar:\n{definition}"
                dropped.append("the enforcing of a custom tool's grammar, which the model is shown")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(self.name or "", self.description or "", parameters)


def custom_input(arguments: str) -> str:
    return str(parsed_arguments(arguments).get("input", ""))


def parsed_arguments(arguments: str) -> Json:
    """Decodes a call's arguments. They are empty if it is unfinished or was cut short."""
    return json_object(arguments) or {}


@dataclass(frozen=True)
class ClientName:
    """The name, kind and namespace by which the client knows a tool."""

    name: str
    kind: str = "function"
    namespace: str | None = None

    @property
    def for_model(self) -> str:
        if not self.namespace or self.namespace == DEFAULT_NAMESPACE:
            return self.name
        return f"{self.namespace.rstrip('_')}__{self.name}"


@dataclass(frozen=True)
class ToolChoice:
    """The tools that an answer may call, and whether it must call one."""

    # The tools that may be called; None for all.
    names: tuple[str, ...] | None = None
    is_required: bool = False


class Toolbox:
    """Gathers tools by the names that the model sees, and remembers the client's name for each.

    A deferred tool is kept from the model until a search has found it. Its definition is then the
    search's result, and the prompt's list of tools stays as it was.
    """

    def __init__(self) -> None:
        self.client_names: dict[str, ClientName] = {}
        self._offered: dict[str, Tool] = {}
        self._deferred: dict[str, Tool] = {}

    def add(self, tool: Tool, known_as: ClientName, is_deferred: bool = False) -> None:
        name = known_as.for_model
        if not _TOOL_NAME.fullmatch(name) or not known_as.name:
            raise ApiError(f"{name[:80]!r} is not a valid name for a tool.", "tools")
        if name in self.client_names:
            raise ApiError(f"Two tools have the name {name!r}.", "tools")
        self.client_names[name] = known_as
        tools = self._deferred if is_deferred else self._offered
        tools[name] = replace(tool, name=name)

    def load(self, name: str) -> str:
        """Makes a deferred tool callable, and returns the words that tell the model so."""
        if name not in self._deferred:
            return f"Found the tool {name}."
        tool = self._offered[name] = replace(self._deferred.pop(name), is_listed=False)
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now call this tool:\n{write_json(definition)}"

    def offered_in(self, chat: Chat, choice: ToolChoice, may_call_several: bool) -> Chat:
        """Returns `chat` with the tools and the choice. Raises ApiError if they do not agree."""
        for name in choice.names or ():
            if name in self._deferred:
                self._offered[name] = self._deferred.pop(name)
        if len(self._offered) > MAX_TOOLS:
            raise ApiError(f"There may be {MAX_TOOLS} tools at most.", "tools")
        chosen = self._offered.keys() if choice.names is None else set(choice.names)
        if not chosen <= self._offered.keys() or (choice.is_required and not chosen):
            raise ApiError("`tool_choice` asks for a tool that is not in `tools`.", "tool_choice")
        is_one_named = choice.is_required and len(choice.names or ()) == 1
        return replace(
            chat,
            tools=tuple(self._offered.values()),
            callable_tools=choice.names,
            must_call=choice.is_required,
            may_call_several=may_call_several and not is_one_named,
        )


def left_out_tool(kind: str | None) -> str:
    return f"a tool of type {str(kind)[:40]!r}"


def openai_tool_choice(given: str | Json | None) -> ToolChoice:
    """Reads `tool_choice`. Chat Completions nests a name under its type; Responses does not."""

    def name_in(choice: Any) -> str:
        kind = choice.get("type", "function")
        named = choice.get(kind, choice)
        # A tool that the API defines is named by its type.
        name = named["name"] if kind in ("function", "custom") else kind
        return ClientName(str(name), namespace=named.get("namespace")).for_model

    if given in (None, "auto", "required"):
        return ToolChoice(is_required=given == "required")
    if given == "none":
        return ToolChoice(())
    try:
        if isinstance(given, dict) and given["type"] == "allowed_tools":
            allowed = given.get("allowed_tools", given)
            return ToolChoice(tuple(map(name_in, allowed["tools"])), allowed["mode"] == "required")
        return ToolChoice((name_in(given),), is_required=True)
    except (KeyError, TypeError, AttributeError):
        message = "`tool_choice` must be auto, none, required, or name tools."
        raise ApiError(message, "tool_choice") from None
