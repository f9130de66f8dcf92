"""Requests that go on from stored responses, and the items of a stored request.

The functions here decode whole requests, so for a large one they run in a child process.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from sdcpd.api.dialects.common.bodies import fields_in
from sdcpd.api.dialects.openai.responses.body import ResponsesBody
from sdcpd.api.dialects.openai.responses.output import id_prefix
from sdcpd.api.dialects.openai.responses.progress import text_part
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json

# An item's id holds its response's and its index, with an underscore between them for an input.
_ITEM_ID = re.compile(r"[a-z]{2,3}_(?P<response>[0-9a-f]{24})(?P<is_input>_?)\d{1,6}")


class StoredTurn(NamedTuple):
    """A stored response and its request, as JSON. The request is empty unless it was asked for."""

    request: bytes
    response: bytes


@dataclass(frozen=True)
class References:
    """The stored responses that a request needs."""

    # As the client wrote it.
    previous: str
    # For each `item_reference`, the id of its response, and whether it is to that one's input.
    items: tuple[tuple[str, bool], ...]

    @classmethod
    def in_body(cls, body: ResponsesBody) -> "References | None":
        ours = filter(None, map(_ITEM_ID.fullmatch, body.referenced_ids()))
        items = tuple((id["response"], bool(id["is_input"])) for id in ours)
        previous = body.previous_response_id or ""
        return cls(previous, items) if previous or items else None


def written_out(data: bytes, previous: StoredTurn | None, turns: Mapping[str, StoredTurn]) -> bytes:
    """Returns a body with the items of the previous response, and with those that it refers to.

    It then needs no other response, so deleting or losing an earlier turn breaks no later one.
    """
    known: dict[str, Json] = {}
    for id, turn in turns.items():
        inputs = _listed_items(id, turn.request) if turn.request else []
        known |= {item["id"]: item for item in inputs + json.loads(turn.response)["output"]}
    fields, items = fields_in(data), []
    if previous:
        items += _input_of(fields_in(previous.request)) + json.loads(previous.response)["output"]
    for item in _input_of(fields):
        is_reference = item.get("type") == "item_reference" or not (
            item.get("type") or item.get("role")
        )
        items.append(known.get(item.get("id", ""), item) if is_reference else item)
    return msgspec.json.encode(fields | {"input": items})


def page_of_input(id: str, request: bytes, after: str, limit: int, is_ascending: bool) -> bytes:
    """Returns the reply that lists some of a request's items. Raises ApiError."""
    items = _listed_items(id, request)[:: 1 if is_ascending else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise ApiError("`after` names no item of this response's input.", "after")
    start = ids.index(after) + 1 if after else 0
    page = items[start : start + limit]
    return msgspec.json.encode(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": start + limit < len(items),
        }
    )


def _input_of(fields: Json) -> list[Json]:
    given = fields.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


def _listed_items(id: str, request: bytes) -> list[Json]:
    """Returns a request's items in their full form, each with an id that no other has."""
    by_id: dict[str, Json] = {}
    for index, item in enumerate(_input_of(fields_in(request))):
        kind = item.get("type") or ("message" if item.get("role") else "item_reference")
        item = {"status": "completed"} | item | {"type": kind}
        if not item.get("id") or item["id"] in by_id:
            item["id"] = f"{id_prefix(kind)}_{id}_{index}"
        if kind == "message" and isinstance(text := item.get("content") or "", str):
            part = {"type": "input_text", "text": text}
            item["content"] = [text_part(False, text) if item["role"] == "assistant" else part]
        by_id[item["id"]] = item
    return list(by_id.values())
