"""The fields that say what form an answer's text must have: a schema or a grammar."""

import re
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta, Struct

from sdcpd.api.dialects.common.reasoning import ReasoningFields
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.request import GenerationRequest, Json, json_object, write_json

MAX_GRAMMAR_LENGTH = 1 << 20
MAX_OPTIONS = 10_000

Source = Annotated[str, Meta(max_length=MAX_GRAMMAR_LENGTH)]
Options = Annotated[list[Source], Meta(min_length=1, max_length=MAX_OPTIONS)]


@dataclass(frozen=True)
class ResponseFormat:
    """The schema in an API's own field for the form of the answer."""

    schema: Json
    is_strict: bool = False


class _StructuredOutputs(Struct):
    json: Json | Source | None = None
    json_object: bool | None = None
    regex: Source | None = None
    choice: Options | None = None
    grammar: Source | None = None
    structural_tag: Json | str | None = None


class ConstraintFields(ReasoningFields, kw_only=True):
    """llama-server's two fields, and vLLM's in their new and their old spelling."""

    json_schema: Json | None = None
    grammar: Source | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Json | Source | None = None
    guided_regex: Source | None = None
    guided_choice: Options | None = None
    guided_grammar: Source | None = None

    def constrained(
        self, request: GenerationRequest, format: ResponseFormat | None
    ) -> GenerationRequest:
        """Returns `request` with the one constraint that is stated. Raises ApiError for several.

        `format` outranks the other schemas.
        """
        given = self.structured_outputs or _StructuredOutputs()
        if given.structural_tag:
            raise unsupported("`structured_outputs.structural_tag`", "structured_outputs")
        request = replace(request, is_schema_strict=format is not None and format.is_strict)
        schemas = [
            format.schema if format else None,
            self.json_schema,
            _parsed(given.json, "structured_outputs"),
            _parsed(self.guided_json, "guided_json"),
            {"type": "object"} if given.json_object else None,
        ]
        stated = [replace(request, schema=each) for each in schemas if each is not None][:1]
        for gbnf in filter(None, (self.grammar, given.grammar, self.guided_grammar)):
            stated.append(replace(request, gbnf=gbnf))
        for regex in filter(None, (given.regex, self.guided_regex)):
            stated.append(replace(request, grammar=f"start: {_lark_regex(regex)}"))
        for options in filter(None, (given.choice, self.guided_choice)):
            literals = map(write_json, options)
            # As one terminal, thousands of options cost the parser no more than one.
            stated.append(replace(request, grammar=f"start: OPTION\nOPTION: {'|'.join(literals)}"))
        if len(stated) > 1:
            raise ApiError("Give one schema, grammar, regex or choice, not several.", "grammar")
        return stated[0] if stated else request


def _parsed(schema: Json | str | None, param: str) -> Json | None:
    if not isinstance(schema, str):
        return schema
    if (parsed := json_object(schema)) is None:
        raise ApiError(f"The schema in `{param}` is not a JSON object.", param)
    return parsed


def _lark_regex(regex: str) -> str:
    """Writes a regular expression for Lark, which would end it at a slash or a line break."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), regex)
    return f"/{escaped}/"


def schema_in(format: Json | None, param: str) -> ResponseFormat | None:
    """Reads a response format. Chat Completions nests its schema, and the other APIs do not."""
    kind = (format or {}).get("type", "text")
    if format is None or kind == "text":
        return None
    described = format.get("json_schema") or format
    schema = described.get("schema") if isinstance(described, dict) else None
    if kind == "json_object" and schema is None:
        return ResponseFormat({"type": "object"})
    if kind not in ("json_object", "json_schema") or not isinstance(schema, dict):
        raise ApiError(f"`{param}` must be text, json_object, or json_schema with a schema.", param)
    return ResponseFormat(schema, described.get("strict") is True)
