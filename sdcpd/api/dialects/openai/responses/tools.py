"""The tools of a request to /v1/responses, which items in its input may add to or take away."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import msgspec
from msgspec import Struct

from sdcpd.api.dialects.common import client_tools, tools
from sdcpd.api.dialects.common.tools import ClientName, Toolbox, ToolFields
from sdcpd.prompting.request import Json, Tool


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


class _Reference(Struct):
    """Names a tool, or a namespace of them. A tool that the API defines is named by its type."""

    type: str
    name: str | None = None
    namespace: str | None = None


class _Entry(Struct):
    definition: ResponsesTool | None = None
    reference: _Reference | None = None


class ToolUpdate(Struct):
    """The `tools` of a `configuration_update` item."""

    add: list[_Entry] | None = None
    remove: list[_Reference] | None = None
    replace: list[_Entry] | None = None


class ActiveTools:
    """Follows a conversation's tools from item to item, to find those that the answer may use."""

    def __init__(self, dropped: list[str]) -> None:
        self._dropped = dropped
        # Each tool's latest definition, and whether that defers it. A tool that is removed stays
        # here, since a reference may bring it back.
        self._defined: dict[ClientName, tuple[Tool, bool]] = {}
        self._found: dict[ClientName, Tool] = {}
        # These hold the names that the model sees.
        self._active: set[str] = set()
        self._by_namespace: defaultdict[str | None, set[str]] = defaultdict(set)

    def define(self, given: list[ResponsesTool]) -> None:
        for tool, name, is_deferred in self._activated(given):
            self._defined[name] = tool, is_deferred

    def note_found(self, found: list[ResponsesTool]) -> None:
        """Takes in a search's result, which may hold tools that the request does not list."""
        for tool, name, _ in self._activated(found):
            self._found.setdefault(name, tool)

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._active = set()
        for reference in update.remove or ():
            self._active -= self._names_for(reference)
        for entry in (*(update.replace or ()), *(update.add or ())):
            if entry.definition:
                self.define([entry.definition])
            if entry.reference:
                self._active |= self._names_for(entry.reference)

    def add_to(self, toolbox: Toolbox) -> None:
        active = [name for name in self._defined if name.for_model in self._active]
        # Without a search that the client runs, nothing would ever load a deferred tool.
        can_defer = any(name.kind == "tool_search" for name in active)
        for name in active:
            tool, is_deferred = self._defined[name]
            toolbox.add(tool, name, can_defer and is_deferred)
        for name, tool in self._found.items():
            if name.for_model in self._active and name.for_model not in toolbox.client_names:
                toolbox.add(tool, name, is_deferred=True)

    def _activated(self, given: list[ResponsesTool]) -> Iterator[tuple[Tool, ClientName, bool]]:
        for fields in given:
            for tool, name, is_deferred in fields.flattened(self._dropped):
                self._active.add(name.for_model)
                self._by_namespace[name.namespace].add(name.for_model)
                yield tool, name, is_deferred

    def _names_for(self, reference: _Reference) -> set[str]:
        if reference.type == "namespace":
            return self._by_namespace[reference.name or ""]
        name = reference.name if reference.type in ("function", "custom") else reference.type
        return {ClientName(name or "", namespace=reference.namespace).for_model}
