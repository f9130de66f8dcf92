"""An answer as the output items of a response, and the events that tell them."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass

from sdcpd.api.answers.answer import Answer
from sdcpd.api.dialects.common.blocks import Change, ContentBlock, changes
from sdcpd.api.dialects.common.sampling import temperature_and_top_p
from sdcpd.api.dialects.common.tools import ClientName, custom_input, parsed_arguments
from sdcpd.api.dialects.openai.responses.progress import text_part
from sdcpd.prompting.request import Json
from sdcpd.protocol.messages import LogitOptions

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "custom_tool_call": "ctc"}


@dataclass(frozen=True)
class OutputForm:
    """How one request wants its output."""

    client_names: Mapping[str, ClientName]
    only_warms_cache: bool
    has_origins: bool
    # Rounds end elsewhere in each run, so only events for single tokens can be made again.
    is_repeatable: bool

    def beginning(self, answer: Answer, model_name: str) -> Json:
        """Returns the members that a response has once its session has begun.

        Its sampling is what it really has, which may be the operator's default.
        """
        options = answer.job.logit_options or LogitOptions()
        return {
            "model": model_name,
            "status": "in_progress",
            **temperature_and_top_p(answer.job.sampling),
            "presence_penalty": options.presence_penalty,
            "frequency_penalty": options.frequency_penalty,
            **answer.losses(),
        }

    async def events(self, answer: Answer) -> AsyncIterator[tuple[str, Json]]:
        """Yields the kind and the members of each event about an item. Raises ApiError."""
        async for change in changes(answer, by_token=self.is_repeatable or self.has_origins):
            if not self.only_warms_cache:
                for kind, members in self._events(answer, change):
                    yield kind, {"output_index": change.block.index} | members

    def _events(self, answer: Answer, change: Change) -> Iterator[tuple[str, Json]]:
        what, block = change.what, change.block
        status = "in_progress"
        if what == "close":
            status = "incomplete" if block.is_cut_off else "completed"
        item = self._item(answer, block, status)
        where: Json = {"item_id": item["id"]}
        if what == "open":
            yield "output_item.added", {"item": item}
        if block.kind != "call":
            yield from self._text_events(change, where | {"content_index": 0})
        elif item["type"] == "function_call" and what == "add":
            yield "function_call_arguments.delta", where | {"delta": change.added}
        elif item["type"] == "function_call" and what == "close":
            whole = {"name": item["name"], "arguments": block.content}
            yield "function_call_arguments.done", where | whole
        elif item["type"] == "custom_tool_call" and what == "close":
            # The text can be taken out of the arguments only once they are whole.
            yield "custom_tool_call_input.delta", where | {"delta": item["input"]}
            yield "custom_tool_call_input.done", where | {"input": item["input"]}
        if what == "close":
            yield "output_item.done", {"item": item}

    def _text_events(self, change: Change, where: Json) -> Iterator[tuple[str, Json]]:
        block = change.block
        part = _part(block)
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if change.what == "open":
            yield "content_part.added", where | {"part": part}
        elif change.what == "add":
            origin = {"origin": change.origin.name.lower()} if self.has_origins else {}
            yield f"{part['type']}.delta", where | logprobs | {"delta": change.added} | origin
        else:
            yield f"{part['type']}.done", where | logprobs | {"text": block.content}
            yield "content_part.done", where | {"part": part}

    def _item(self, answer: Answer, block: ContentBlock, status: str) -> Json:
        """Returns a block as an output item, which has no content while it is in progress."""
        is_whole = status != "in_progress"
        parts = [_part(block)] if is_whole else []
        members: Json
        if block.kind == "text":
            members = {"type": "message", "role": "assistant", "content": parts}
        elif block.kind == "reasoning":
            members = {"type": "reasoning", "summary": [], "content": parts}
        else:
            name = self.client_names.get(block.name) or ClientName(block.name)
            members = _call(name, block.content if is_whole else "") | {"call_id": block.call_id}
        id = f"{id_prefix(members['type'])}_{answer.id}{block.index}"
        return {"id": id, "status": status, **members}

    def outcome(self, answer: Answer) -> Json:
        """Returns the members that a response gains when its answer is whole."""
        num_input = len(answer.job.prompt)
        num_output = 0 if self.only_warms_cache else answer.num_tokens
        usage = {
            "input_tokens": num_input,
            "input_tokens_details": {
                "cached_tokens": answer.counts.cached,
                "cache_write_tokens": 0,
            },
            "output_tokens": num_output,
            "output_tokens_details": {
                "reasoning_tokens": min(answer.num_reasoning_tokens, num_output)
            },
            "total_tokens": num_input + num_output,
        }
        totals = {"usage": usage, "timings": answer.timings()}
        if answer.finish_reason == "length" and not self.only_warms_cache:
            details = {"reason": "max_output_tokens"}
            return totals | {"status": "incomplete", "incomplete_details": details}
        return totals | {"status": "completed", "completed_at": int(time.time())}


def id_prefix(item_type: str) -> str:
    return _ID_PREFIXES.get(item_type, "fc")


def _part(block: ContentBlock) -> Json:
    return text_part(block.kind == "reasoning", block.content)


def _call(name: ClientName, arguments: str) -> Json:
    named = {"name": name.name, "namespace": name.namespace}
    if name.namespace is None:
        del named["namespace"]
    if name.kind == "function":
        return {"type": "function_call", **named, "arguments": arguments}
    if name.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": custom_input(arguments)}
    given = parsed_arguments(arguments)
    members: Json = {
        "local_shell": {"action": {"type": "exec", "command": [], "env": {}} | given},
        "shell": {"action": {"commands": []} | given},
        "apply_patch": {"operation": {"type": "update_file", "path": "", "diff": ""} | given},
        "tool_search": {"execution": "client", "arguments": given},
    }
    return {"type": f"{name.kind}_call", **members[name.kind]}
