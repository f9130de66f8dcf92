"""Gives the target's vocabulary to drafters on other hosts, which do not have its file."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.gguf_header import without_weights
from sdcpd.models.identity import ModelFile
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Call, Route


class VocabularyServer:
    """Serves it as a GGUF file without tensors, in zlib's format. That takes a few megabytes."""

    def __init__(self, digest: bytes, current_file: Callable[[], Awaitable[ModelFile]]) -> None:
        self._path = f"vocabularies/{to_base64url(digest)}"
        self._current_file = current_file
        self._packed: bytes | None = None
        self._packing = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [Route("GET", self._path, {Role.DRAFTER}, self._get)]

    async def _get(self, call: Call) -> bytes:
        async with self._packing:
            if self._packed is None:
                try:
                    file = await self._current_file()
                    self._packed = await asyncio.to_thread(pack_vocabulary, Path(file.path))
                except UserError as error:
                    raise Problem(Code.UNAVAILABLE, str(error)) from None
            return self._packed


def pack_vocabulary(path: Path) -> bytes:
    return zlib.compress(without_weights(path), level=1)
