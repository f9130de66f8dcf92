"""/v1/messages, Anthropic's API."""

from aiohttp import web

from sdcpd.api.answers.answer import Answer
from sdcpd.api.dialects.anthropic.messages_body import MessagesBody
from sdcpd.api.dialects.common.blocks import ContentBlock, changes, whole_blocks
from sdcpd.api.dialects.common.bodies import TURN_CONTROLS, read_json
from sdcpd.api.dialects.common.call import ApiCall
from sdcpd.api.dialects.common.tools import parsed_arguments
from sdcpd.api.streams import EVENTS, Stream
from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# For each kind of block, the type of its deltas and the member that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesCall(ApiCall):
    """A request to /v1/messages, and its reply."""

    takes_images = True

    def __init__(self, data: bytes) -> None:
        body = read_json(data, MessagesBody, {**TURN_CONTROLS, "mcp_servers": ([],)})
        self.model = body.model
        self.dropped = []
        self.requests = [body.read(self.dropped)]
        self.is_streamed = bool(body.stream)
        self._only_warms_cache = body.max_tokens == 0

    @staticmethod
    def error_body(error: ApiError) -> Json:
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        details = {"type": _ERROR_TYPES.get(error.status, usual), "message": str(error)}
        return {"type": "error", "error": details, "request_id": None}

    async def reply(
        self, request: web.Request, answers: list[Answer], model_name: str
    ) -> web.StreamResponse:
        (answer,) = answers
        if self.is_streamed:
            return await self._stream(request, answer, model_name)
        blocks = await whole_blocks(answer)
        content = [] if self._only_warms_cache else [_content(block) for block in blocks]
        message = self._message(answer, model_name, content)
        return web.json_response(message | {"timings": answer.timings()})

    async def _stream(
        self, request: web.Request, answer: Answer, model_name: str
    ) -> web.StreamResponse:
        stream = Stream(EVENTS)

        async def send(kind: str, **members: object) -> None:
            await stream.send({"type": kind, **members})

        async with stream.opened(request, self.error_body, lambda: {"type": "ping"}):
            await send("message_start", message=self._message(answer, model_name, []))
            async for change, block, added, _ in changes(answer):
                if self._only_warms_cache:
                    continue
                if change == "open":
                    content = _content(block)
                    await send("content_block_start", index=block.index, content_block=content)
                elif change == "add":
                    kind, member = _DELTAS[block.kind]
                    delta = {"type": kind, member: added}
                    await send("content_block_delta", index=block.index, delta=delta)
                else:
                    await send("content_block_stop", index=block.index)
            totals = {"usage": self._usage(answer), "timings": answer.timings()}
            await send("message_delta", delta=self._ending(answer), **totals)
            await send("message_stop")
        return stream.response

    def _message(self, answer: Answer, model_name: str, content: list[Json]) -> Json:
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": content,
            **self._ending(answer),
            "usage": self._usage(answer),
        }

    def _ending(self, answer: Answer) -> Json:
        reason = self._stop_reason(answer)
        return {
            "stop_reason": reason,
            "stop_sequence": answer.stops.matched if reason == "stop_sequence" else None,
            "stop_details": None,
            "container": None,
        }

    def _stop_reason(self, answer: Answer) -> str | None:
        if answer.finish_reason is None:
            return None
        if self._only_warms_cache:
            return "max_tokens"
        if answer.stops.matched:
            return "stop_sequence"
        if answer.finish_reason == "length":
            has_reached_limit = answer.job.max_new == self.requests[0].max_tokens
            return "max_tokens" if has_reached_limit else "model_context_window_exceeded"
        return "tool_use" if answer.finish_reason == "tool_calls" else "end_turn"

    def _usage(self, answer: Answer) -> Json:
        num_sent = 0 if self._only_warms_cache else answer.num_tokens
        return {
            "input_tokens": len(answer.job.prompt) - answer.counts.cached,
            "cache_read_input_tokens": answer.counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_sent,
            "output_tokens_details": {
                "thinking_tokens": min(answer.num_reasoning_tokens, num_sent)
            },
            **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
        }


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.content, "citations": None}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.content, "signature": ""}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": parsed_arguments(block.content),
        "caller": {"type": "direct"},
    }
