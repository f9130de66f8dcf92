"""The vocabularies that a drafter needs: its model's, and the target's."""

import asyncio
import functools
import logging
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from sdcpd.clock import now
from sdcpd.engine.text.byte_tokenizer import ByteTokenizer
from sdcpd.engine.text.grammar import Grammars
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.errors import UserError
from sdcpd.protocol.problems import Problem, to_base64url
from sdcpd.transport.exchange import Peer

# Several times the largest that is in use.
MAX_VOCABULARY_BYTES = 128 << 20
FETCH_LIMIT_S = 120
# After a failure, sessions do without the vocabulary for this long before it is asked for again.
RETRY_S = 60

log = logging.getLogger(__name__)


class Vocabulary:
    """One tokenizer, known by its digest. Each form of it is made at its first use, slowly."""

    def __init__(self, digest: bytes, read: Callable[[], Tokenizer]) -> None:
        self.digest = digest
        self._read = functools.cache(read)
        self.grammars = Grammars(self._read)

    @functools.cached_property
    def as_bytes(self) -> ByteTokenizer:
        return ByteTokenizer(self._read())


class Vocabularies:
    """Holds `own`, the draft model's vocabulary, and `target`, that of a local target.

    Any other is fetched from the router and takes the place of `target`, so a drafter on another
    host needs no copy of the target's file, and follows the router from one model to the next.
    """

    def __init__(self, router: Peer, own: Vocabulary | None, target: Vocabulary | None) -> None:
        self._router = router
        self._own = own
        self._target = target
        self._fetching = asyncio.Lock()
        self._failed: tuple[bytes, float] | None = None
        if target:
            self._prepare_translation(target)

    @property
    def own(self) -> Vocabulary:
        if self._own is None:
            raise ValueError("a drafter without a model has no vocabulary of its own")
        return self._own

    def _prepare_translation(self, target: Vocabulary) -> None:
        """Builds the tables for translating now, since no round should wait seconds for them."""
        if self._own and self._own.digest != target.digest:
            target.as_bytes.encode(b"")
            self._own.as_bytes.extensions_of(b"")

    def _at_hand(self, digest: bytes) -> Vocabulary | None:
        return next((v for v in (self._target, self._own) if v and v.digest == digest), None)

    async def of(self, digest: bytes) -> Vocabulary | None:
        """Returns the vocabulary with this digest, fetching it if need be.

        It is None if the router will not give it, as one that knows only the spec cannot.
        """
        # The router gives up on a slow assignment, but the next one will want the same.
        return self._at_hand(digest) or await asyncio.shield(self._fetch(digest))

    async def _fetch(self, digest: bytes) -> Vocabulary | None:
        async with self._fetching:
            has_failed = self._failed and self._failed[0] == digest and now() < self._failed[1]
            if not (has_failed or self._at_hand(digest)):
                path = f"vocabularies/{to_base64url(digest)}"
                try:
                    packed = await self._router.call(
                        "GET", path, attempts=2, timeout_s=FETCH_LIMIT_S
                    )
                    self._target = await asyncio.to_thread(self._unpack, digest, packed)
                except (Problem, UserError, OSError, zlib.error) as error:
                    log.warning("The target's vocabulary could not be fetched: %s", error)
                    self._failed = (digest, now() + RETRY_S)
            return self._at_hand(digest)

    def _unpack(self, digest: bytes, packed: bytes) -> Vocabulary:
        unpacker = zlib.decompressobj()
        data = unpacker.decompress(packed, MAX_VOCABULARY_BYTES)
        if not unpacker.eof:
            raise UserError(f"it is cut short, or larger than {MAX_VOCABULARY_BYTES >> 20} MiB")
        with tempfile.NamedTemporaryFile(prefix="sdcpd-vocabulary-", suffix=".gguf") as file:
            file.write(data)
            file.flush()
            tokenizer = Tokenizer(Path(file.name))
        vocabulary = Vocabulary(digest, lambda: tokenizer)
        self._prepare_translation(vocabulary)
        return vocabulary
