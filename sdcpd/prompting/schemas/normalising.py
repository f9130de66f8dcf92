"""One spelling for the many dialects of JSON Schema.

A normalised schema has only keywords that forbid something. Each of its local references points at
a member of one `$defs` table at the top, so any part of it can be cut out and stand alone.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from sdcpd.prompting.request import Json

# A schema is an object or a boolean, but a client may have put anything in its place.
Schema = Any

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
DEFINITIONS = "#/$defs/"

_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_ASSERTIONS = {
    *("$ref", "$dynamicRef", "$recursiveRef", "type", "const", "enum"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "minProperties", "maxProperties", "dependentRequired", "dependencies"),
}
_CONSTRAINTS = (_HOLD_SCHEMAS | _HOLD_NAMED_SCHEMAS | _ASSERTIONS) - {"$defs"}
# To the standard a format is only an annotation. llguidance knows these, and refuses any other.
_ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_ANYTHING: tuple[Schema, ...] = (True, {})
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "not": (False,),
    "allOf": ([],),
    "uniqueItems": (False,),
    "minimum": (-sys.float_info.max,),
    "maximum": (sys.float_info.max,),
    "minLength": (0,),
    "minItems": (0,),
    "minProperties": (0,),
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "patternProperties": ({},),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}
# Without one of these beside it, `unevaluatedProperties` means `additionalProperties`.
_EVALUATE_MEMBERS = {
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "if"),
    *("dependentSchemas", "dependencies", "additionalProperties"),
}
# Each of these keywords does nothing unless one of its partners stands beside it.
_PARTNERS = {
    "if": ("then", "else"),
    "then": ("if",),
    "else": ("if",),
    "minContains": ("contains",),
    "maxContains": ("contains",),
}


def with_parts(schema: Json, change: Callable[[Schema], Schema]) -> Json:
    """Returns a copy of `schema` in which `change` has replaced each schema directly inside."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list):
            changed[keyword] = [change(part) for part in value]
        elif keyword in _HOLD_SCHEMAS:
            changed[keyword] = change(value)
    return changed


def all_parts(schema: Schema) -> Iterator[Json]:
    """Yields `schema` and every schema inside it. References are not followed."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict):
            yield part
            with_parts(part, waiting.append)


def definition_name(schema: Json) -> str | None:
    """Returns the name of the member of `$defs` that a normalised schema refers to, if any."""
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith(DEFINITIONS):
        return reference.removeprefix(DEFINITIONS)
    return None


def split(schema: Json) -> tuple[Json, Json]:
    """Splits a normalised schema into its body and its `$defs`."""
    body = dict(schema)
    return body, body.pop("$defs", {})


def standalone(part: Schema, definitions: Json) -> Json:
    """Returns `part` with the definitions that it needs."""
    if not isinstance(part, dict):
        return {} if part is True else {"allOf": [part]}
    needed: Json = {}
    waiting = [part]
    while waiting:
        for name in map(definition_name, all_parts(waiting.pop())):
            if name is not None and name in definitions and name not in needed:
                needed[name] = definitions[name]
                waiting.append(definitions[name])
    return part | {"$defs": needed} if needed else part


def normalised(root: Json) -> Json:
    """Returns a schema that permits what `root` does, in the one spelling described above."""
    names: dict[str, str] = {}
    targets: list[Schema] = []

    def normalise(schema: Schema) -> Schema:
        if not isinstance(schema, dict):
            return schema
        schema = _simplified(with_parts(_constraints_of(schema), normalise))
        reference = schema.get("$ref")
        target = _target(root, reference)
        if target is not None:
            if reference not in names:
                names[schema["$ref"]] = f"d{len(targets)}"
                targets.append(target)
            schema["$ref"] = DEFINITIONS + names[schema["$ref"]]
        return schema

    body: Json = normalise(root)
    definitions: Json = {}
    # Normalising one target may find further ones. A loop, since chains of them can be long.
    while len(definitions) < len(targets):
        index = len(definitions)
        definitions[f"d{index}"] = normalise(targets[index])
    return body | {"$defs": definitions} if definitions else body


def _constraints_of(schema: Json) -> Json:
    """Returns `schema` without annotations, in the standard's words where a dialect has its own."""
    kept = {
        keyword: value
        for keyword, value in schema.items()
        if keyword in _CONSTRAINTS and (value is not None or keyword == "const")
    }
    if isinstance(kept.get("type"), str):
        kept["type"] = kept["type"].lower()
        if schema.get("nullable") is True:
            kept["type"] = [kept["type"], "null"]
    match schema.get("discriminator"), kept.get("required", []):
        # A union's tag must be there, even if it has a default, or Pydantic cannot pick a branch.
        case {"propertyName": str(tag)}, list(required) if tag not in required:
            kept["required"] = [*required, tag]
    # Drafts before 2020 spell a tuple in this way, and ignore `additionalItems` elsewhere.
    further_items = kept.pop("additionalItems", True)
    if isinstance(kept.get("items"), list):
        kept["prefixItems"], kept["items"] = kept["items"], further_items
    if "unevaluatedProperties" in kept and not kept.keys() & _EVALUATE_MEMBERS:
        kept["additionalProperties"] = kept.pop("unevaluatedProperties")
    return kept


def _simplified(schema: Json) -> Json:
    def forbids_nothing(keyword: str, value: object) -> bool:
        if keyword == "format":
            return value not in _ENFORCED_FORMATS
        if keyword in _PARTNERS:
            return not any(partner in schema for partner in _PARTNERS[keyword])
        return value in _HARMLESS_VALUES.get(keyword, ())

    if schema.get("not") in _ANYTHING:  # how Zod writes a value that may not be there
        return {"allOf": [False]}
    return {key: value for key, value in schema.items() if not forbids_nothing(key, value)}


def _target(root: Json, reference: object) -> Schema | None:
    """Returns the part of `root` that a reference names by a pointer, an anchor or an id."""
    if not isinstance(reference, str):
        return None
    if not (reference == "#" or reference.startswith("#/")):
        for part in all_parts({"allOf": [root, {"$defs": root.get("definitions")}]}):
            if reference in (part.get("$id"), f"#{part.get('$anchor', '')}"):
                return part
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target
