"""Where an image's rows come from once memory no longer has them. The cache is the real one."""

import contextlib
from hashlib import sha256, shake_128

import pytest

from sdcpd.api.answers.sight import Sight
from sdcpd.prefix_cache.memory_tier import MemoryTier
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.processes.image_wire import EncodedTile, ImageLayout, Tile
from sdcpd.prompting.images import images_in
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Image
from sdcpd.protocol.images import PIECE_BYTES, num_pieces

SCOPE = b"s" * 16
ROW_WIDTH = 1024
# The first tile takes two pieces.
TILES = (Tile(PIECE_BYTES // (4 * ROW_WIDTH) + 5), Tile(3))


def rows_of(data, index):
    return shake_128(data + bytes([index])).digest(4 * ROW_WIDTH * TILES[index].num_rows)


class Workers:
    """Stands for both the preparer and the image encoder, and counts the tiles encoded."""

    def __init__(self):
        self.num_encoded, self.fingerprint = 0, b"gpu"

    async def measure_image(self, data):
        return 1, 1

    async def decode_image(self, data):
        return data

    async def lay_out(self, width, height):
        return ImageLayout((7, TILES[0], 8, TILES[1], 9), ROW_WIDTH, b"gpu")

    @contextlib.asynccontextmanager
    async def opened(self, key, pixels):
        async def encode(index):
            self.num_encoded += 1
            return EncodedTile(rows_of(await pixels(), index), self.fingerprint)

        yield encode


@contextlib.contextmanager
def cache_in(folder, budget_bytes=1 << 28):
    index = PrefixIndex(MemoryTier(0), DiskTier(folder, budget_bytes), 3600)
    with contextlib.closing(PrefixCacheServer(index)) as cache:
        yield cache


async def assert_gives_rows(workers, cache, data=b"file", **options):
    """Asks a Sight that keeps only the last tile in memory, as a verifier would."""
    sight = Sight(workers, workers, cache.image_rows, budget_bytes=0)
    message = ChatMessage("user", "", images=(Image(0, data, sha256(data).digest()),))
    images = await sight.look_at(GenerationRequest(Chat((message,)), **options), SCOPE)
    await images.encode_for(images_in(images.laid_out())[0].tokens)
    assert [span.start for span in images.spans] == [1, TILES[0].num_rows + 2]
    for index, span in enumerate(images.spans):
        expected = rows_of(data, index)
        pieces = [await images.piece_of_rows(span, n) for n in range(num_pieces(len(expected)))]
        assert b"".join(pieces) == expected
    await cache.catch_up()


async def test_rows_come_from_the_disk_after_a_restart(tmp_path):
    workers = Workers()
    for _ in range(2):
        with cache_in(tmp_path) as cache:
            await assert_gives_rows(workers, cache)
    assert workers.num_encoded == len(TILES)


async def test_without_a_cache_a_tile_that_has_gone_is_encoded_again(tmp_path):
    workers = Workers()
    with cache_in(tmp_path, 0) as cache:
        await assert_gives_rows(workers, cache)
    assert workers.num_encoded == 2 * len(TILES)


async def test_damaged_rows_are_encoded_again(tmp_path):
    workers = Workers()
    with cache_in(tmp_path) as cache:
        await assert_gives_rows(workers, cache)
        (piece,) = (each for each in tmp_path.rglob("kv.*") if each.stat().st_size == PIECE_BYTES)
        piece.write_bytes(bytes(PIECE_BYTES))
        await assert_gives_rows(workers, cache)
    assert workers.num_encoded == len(TILES) + 1


@pytest.mark.parametrize(("fingerprint", "uses_cache"), [(b"cpu", True), (b"gpu", False)])
async def test_other_bits_and_private_rows_are_not_saved(tmp_path, fingerprint, uses_cache):
    workers = Workers()
    workers.fingerprint = fingerprint
    with cache_in(tmp_path) as cache:
        await assert_gives_rows(workers, cache, uses_cache=uses_cache)
        assert not cache.index.tree.entries


async def test_unsaved_images_beyond_the_budget_are_still_encoded_only_once(tmp_path):
    workers, files = Workers(), [bytes([n]) for n in range(4)]
    with cache_in(tmp_path, 0) as cache:
        sight = Sight(workers, workers, cache.image_rows, budget_bytes=2 * PIECE_BYTES)
        sent = tuple(Image(0, data, sha256(data).digest()) for data in files)
        request = GenerationRequest(Chat((ChatMessage("user", "", images=sent),)))
        images = await sight.look_at(request, SCOPE)
        prompt = sum((image.tokens for image in images_in(images.laid_out())), ())
        await images.encode_for(prompt)
        for span in images.spans:
            for piece in range(num_pieces(4 * ROW_WIDTH * span.num_rows)):
                await images.piece_of_rows(span, piece)
    assert (images.num_tokens, workers.num_encoded) == (len(prompt), len(files) * len(TILES))
