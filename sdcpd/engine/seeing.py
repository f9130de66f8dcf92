"""A model whose sequences may hold the rows of images among their tokens."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sdcpd.engine.batch import ImageBatch
from sdcpd.engine.image_blocks import BlockHeader, Buffer, digest_of, read_block, write_block
from sdcpd.engine.library import llama
from sdcpd.engine.llama import WHOLE_SEQUENCE, LlamaModel
from sdcpd.engine.model import Chunk, ImageRows, ModelFailed
from sdcpd.engine.saved_cells import num_cells_in, pick_cells
from sdcpd.protocol.messages import ImageSpan
from sdcpd.protocol.sampling import Logits


class SeeingModel(LlamaModel):
    """Runs images' rows, and knows which image each of a sequence's cells came from.

    Its callers count a sequence in cells, one for each token or row. With M-RoPE, llama.cpp does
    not: an image is a grid whose cells all lie at one position, and the text goes on as many
    positions later as its longer side has cells. This class translates. llama.cpp cannot part the
    cells of a grid, so a sequence that is cut or shared there ends where the grid began.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Takes LlamaModel's arguments, of which `image_rows` is the most that a pass holds."""
        # For each sequence, the spans that it has at least a part of. Each is replaced and never
        # changed, since it is read during a pass.
        self._spans: dict[int, tuple[ImageSpan, ...]] = {}
        # The last grid that was copied out of llama.cpp, while its blocks are being saved.
        self._copied_grid: tuple[int, ImageSpan] | None = None
        self._copy = bytearray()
        super().__init__(*arguments, **options)
        rope = llama.llama_model_rope_type(self._model)
        self._has_grids = rope in (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)
        self._image_batch = ImageBatch(options["image_rows"])

    def images_in(self, sequence: int) -> tuple[ImageSpan, ...]:
        return self._spans.get(sequence, ())

    def forward(self, chunks: Sequence[Chunk], width: int = 0) -> list[Logits]:
        # Tokens and rows cannot share a call. The tokens go last, as their logits are borrowed.
        for chunk in chunks:
            if chunk.image:
                self._forward_image(chunk, chunk.image)
        texts = [chunk for chunk in chunks if not chunk.image]
        results = super().forward(texts, width) if texts else []
        if len(texts) == len(chunks):
            return results
        none = np.empty((0, self.vocabulary_size), np.float32)
        return [none if chunk.image else results.pop(0) for chunk in chunks]

    def _forward_image(self, chunk: Chunk, image: ImageRows) -> None:
        span, sequence = image.span, chunk.sequence
        # The windows of llama.cpp are measured in positions, and ours in cells.
        if bool(span.columns) != self._has_grids or (span.columns and self.window):
            raise ModelFailed("the image's rows are not placed as this model needs them")
        first = chunk.start - span.start
        rows = range(first, first + len(chunk.tokens))
        self._image_batch.fill(sequence, self._position(sequence, span.start), image, rows)
        llama.llama_set_causal_attn(self._context, span.is_causal)
        try:
            self._decode(self._image_batch.native, len(rows))
        finally:
            llama.llama_set_causal_attn(self._context, True)
        self._lend_to_twin(sequence, sequence, chunk.start, chunk.start + len(rows))
        if first == 0:
            self._spans[sequence] = (*self.images_in(sequence), span)

    def _grid_around(self, sequence: int, index: int) -> ImageSpan | None:
        """Returns the grid that has cells on both sides of `index`, if there is one."""
        grids = (span for span in self.images_in(sequence) if span.columns)
        return next((grid for grid in grids if grid.start < index < grid.end), None)

    def _position(self, sequence: int, index: int) -> int:
        spans = self.images_in(sequence)
        if not (spans and self._has_grids):
            return index
        return index - sum(s.num_rows - s.num_positions for s in spans if s.end <= index)

    def can_cut_at(self, sequence: int, length: int) -> bool:
        return self._grid_around(sequence, length) is None

    def _last_cut(self, sequence: int, length: int) -> int:
        grid = self._grid_around(sequence, length) if self._has_grids else None
        return grid.start if grid else length

    def truncate(self, sequence: int, length: int) -> int:
        return super().truncate(sequence, self._last_cut(sequence, length))

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        return super().share_prefix(source, empty, self._last_cut(source, length))

    def remove_from(self, sequence: int, length: int) -> bool:
        if not super().remove_from(sequence, self._position(sequence, length)):
            return False
        if sequence < self.num_sequences:
            self._hold(sequence, self.images_in(sequence), max(0, length))
        return True

    def copy_attention(self, source: int, empty: int, start: int, end: int) -> None:
        super().copy_attention(
            source, empty, self._position(source, start), self._position(source, end)
        )
        if empty < self.num_sequences:
            self._hold(empty, self.images_in(source), end)

    def _hold(self, sequence: int, spans: tuple[ImageSpan, ...], length: int) -> None:
        """Notes that the sequence has been cut back to `length`, or has been given that prefix."""
        if spans and spans[-1].start >= length:
            spans = tuple(span for span in spans if span.start < length)
        self._spans[sequence] = spans
        copied = self._copied_grid
        if copied and copied[0] == sequence and length < copied[1].end:
            self._drop_copy()

    def save(self, sequence: int, start: int, end: int) -> bytes | None:
        grids = [self._grid_around(sequence, index) for index in (start, end)]
        edges = {edge for grid in grids if grid for edge in (grid.start, grid.end)}
        cuts = sorted({start, end} | {edge for edge in edges if start < edge < end})
        parts = [self._save_part(sequence, *bounds) for bounds in pairwise(cuts)]
        if not all(parts):
            return None
        spans = self.images_in(sequence)
        own = [span for span in spans if start <= span.start < end]
        earlier = digest_of(span for span in spans if span.start < start)
        return write_block(BlockHeader(list(map(len, parts)), own, earlier), parts)

    def _save_part(self, sequence: int, start: int, end: int) -> bytes:
        """Saves cells that lie in one grid, or else part none. Returns nothing if that fails."""
        grid = self._grid_around(sequence, start) or self._grid_around(sequence, end)
        if grid is None:
            return super().save(sequence, start, end) or b""
        # A grid that was still being computed had fewer cells than it has now.
        if self._copied_grid != (sequence, grid) or num_cells_in(self._copy) < end - grid.start:
            self._drop_copy()
            with self.pinning({sequence: range(grid.start, grid.end)}):
                self._copy = self._read_buffer(self._scratch, WHOLE_SEQUENCE)
            if not self._copy:
                return b""
            self._copied_grid = sequence, grid
        data = pick_cells(self._copy, start - grid.start, end - grid.start)
        if end == grid.end:
            self._drop_copy()
        return data

    def _drop_copy(self) -> None:
        self._copied_grid, self._copy = None, bytearray()

    def load(self, sequence: int, data: Buffer) -> bool:
        header, parts = read_block(data)
        held = self.images_in(sequence)
        # The block may have been computed after another image, whose ids happen to be the same.
        if header.earlier != digest_of(held):
            return False
        self._spans[sequence] = (*held, *header.spans)
        return all(LlamaModel.load(self, sequence, part) for part in parts)
