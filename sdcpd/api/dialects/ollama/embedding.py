"""/api/embed, and the older /api/embeddings."""

import time
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from sdcpd.api.answers.encoder_client import MAX_INPUTS, EncoderClient
from sdcpd.api.dialects.common.bodies import read_json
from sdcpd.api.dialects.ollama.bodies import Named
from sdcpd.api.dialects.openai.embeddings import shortened
from sdcpd.api.json_pieces import reply_in_pieces


class _Body(Named, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=MAX_INPUTS)] | None = None
    # The one text of /api/embeddings.
    prompt: str | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


class OllamaEmbed:
    """A request to /api/embed, and its reply. One without a text only loads its model."""

    def __init__(self, data: bytes) -> None:
        body = read_json(data, _Body)
        self.model = body.model_name()
        self.keep_s = body.keep_s()
        given = body.input or body.prompt or []
        self._texts = [given] if isinstance(given, str) else given
        # Unlike OpenAI's API, Ollama's cuts a long text unless it is told not to.
        self._truncates = body.truncate is not False
        self._dimensions = body.dimensions or None
        self._received_ns = time.time_ns()

    async def reply(self, request: web.Request, encoder: EncoderClient) -> web.StreamResponse:
        load_ns = time.time_ns() - self._received_ns
        result = await encoder.embed(self._texts, self._truncates)
        vectors = shortened(result.vectors, self._dimensions if self._texts else None)
        fields = {
            "model": self.model,
            "total_duration": time.time_ns() - self._received_ns,
            "load_duration": load_ns,
            "prompt_eval_count": result.num_tokens,
        }
        rows = (vector.tolist() for vector in vectors)
        return await reply_in_pieces(request, fields, "embeddings", rows)


class OllamaEmbedOne(OllamaEmbed):
    """A request to /api/embeddings, whose reply is a single vector."""

    async def reply(self, request: web.Request, encoder: EncoderClient) -> web.StreamResponse:
        result = await encoder.embed(self._texts[:1], self._truncates)
        return web.json_response({"embedding": result.vectors.ravel().tolist()})
