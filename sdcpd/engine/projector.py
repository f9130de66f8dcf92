"""A model's projector, which turns a picture into rows of its input, on llama.cpp's mtmd library.

Importing this module loads that library, so only a process that encodes images should do so.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char_p
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray

from sdcpd.engine import library
from sdcpd.engine.kernels.choice import KernelPath, image_device
from sdcpd.engine.library import last_errors, llama
from sdcpd.engine.model import ModelFailed
from sdcpd.errors import GpuUnavailable, UserError
from sdcpd.processes.image_wire import Pixels, Tile

# The bindings' annotations describe ctypes too narrowly to check calls against.
mtmd: Any = mtmd_cpp

# The short side of a thinner picture would be scaled to nothing, or its long side past the limit
# on tokens. Qwen's own processor draws the line here too.
MAX_ASPECT_RATIO = 200
# The picture by which a projector's positions are checked, and where in a prompt it is put.
_TRIAL_SIZE, _TRIAL_START = (640, 480), 7
_LIMITS_CROSS = "is less than image_min_pixels"
# mtmd gives such a name to the result of each layer.
_LAYER_END = b"layer_out-"
_name_of = library.ggml_function("get_name", c_char_p, ctypes.c_void_p)


class Projector:
    """Lays out and encodes pictures for one model. Not safe for two threads at once."""

    def __init__(
        self,
        path: Path,
        model_path: Path,
        kernels: KernelPath,
        uses_gpu: bool,
        threads: int,
        max_tokens: int | None,
        share_of: Callable[[int], int] = lambda threads: threads,
    ) -> None:
        """Loads the projector, but none of the model's weights. Raises UserError.

        `max_tokens` replaces the projector's own limit for a picture, if it has one. `share_of`
        says how many of the threads may be used now. One tile can take a minute, so our kernels ask
        that after each layer.
        """
        self._ours = kernels.ours
        self._share_of = share_of
        self._threads = threads
        self._on_node = llama.ggml_backend_sched_eval_callback(self._pause_after_layers)
        self._context = None
        # A vocabulary alone would lack the width of a row, and for some families the kind of RoPE.
        self._model = library.open_model(
            model_path, no_alloc=True, load_mode=llama.LLAMA_LOAD_MODE_NONE, use_extra_bufts=False
        )
        self.row_width: int = llama.llama_model_n_embd_inp(self._model)
        try:
            self._context = self._load(path, model_path, uses_gpu, threads, max_tokens)
            self._check(path)
        except UserError:
            self.close()
            raise
        self.use_threads(threads)

    def _load(
        self, path: Path, model_path: Path, uses_gpu: bool, threads: int, max_tokens: int | None
    ) -> int:
        mtmd.mtmd_log_set(library.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads = threads
        params.print_timings = False
        # A GPU settles its kind of attention then, which must not depend on the first picture.
        params.use_gpu = params.warmup = uses_gpu
        if uses_gpu and (reason := library.open_gpu()):
            raise GpuUnavailable(f"{path} was to run on the GPU, but there is none: {reason}.")
        if self._ours:
            # mtmd takes any device that it is given for a GPU.
            params.use_gpu = True
            params.device = image_device()
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            params.cb_eval = self._on_node
        if max_tokens:
            params.image_max_tokens = max_tokens
        while not (context := mtmd.mtmd_init_from_file(os.fsencode(path), self._model, params)):
            errors = library.why_not_loaded(path)
            if _LIMITS_CROSS not in errors or params.image_min_tokens == 1:
                raise UserError(
                    f"llama.cpp (llama-cpp-python {library.VERSION}) cannot load {path} as the "
                    f"projector of {model_path.name}: {errors}. If the file is damaged, fetch it "
                    "again; if it is another model's, name the right one as `projector`."
                )
            # mtmd tells a projector's own least count of tokens in no other way.
            params.image_min_tokens = 1
        return int(context)

    def _check(self, path: Path) -> None:
        if not mtmd.mtmd_support_vision(self._context):
            raise UserError(f"{path} has no part for images.")
        try:
            trial = OpenImage(self._context, self.row_width, *_TRIAL_SIZE, None)
        except ValueError as error:
            raise UserError(f"{path} cannot be used: {error}") from None
        is_known = trial.has_known_positions()
        trial.close()
        if not is_known:
            raise UserError(f"{path} gives an image's rows positions of a kind that sdcpd lacks.")

    def use_threads(self, count: int) -> None:
        """Sets the threads of our kernels. llama.cpp's keep the count that they began with."""
        self._threads = count
        if self._ours:
            self._ours.use_threads(self._share_of(count))

    def _pause_after_layers(self, node: int, is_question: bool, _: int | None) -> bool:
        """ggml asks whether to pause after each node, and calls again at each such pause."""
        if is_question:
            return bool(_name_of(node).startswith(_LAYER_END))
        self.use_threads(self._threads)
        return True

    def lay_out(self, width: int, height: int) -> tuple[Tile | int, ...]:
        """Returns what stands for a picture of this size in a prompt. Raises ValueError."""
        image = OpenImage(self._context, self.row_width, width, height, None)
        image.close()
        return image.parts

    def open(self, pixels: Pixels) -> "OpenImage":
        """Resizes a picture and cuts it into tiles. Raises ValueError."""
        return OpenImage(self._context, self.row_width, pixels.width, pixels.height, pixels.rgb)

    def close(self) -> None:
        mtmd.mtmd_free(self._context)
        llama.llama_model_free(self._model)
        self._context = self._model = None


class OpenImage:
    """A picture's tiles, ready to be encoded. Close it before its projector."""

    def __init__(
        self, context: int | None, row_width: int, width: int, height: int, rgb: bytes | None
    ) -> None:
        """Without `rgb` it has its `parts`, but cannot be encoded."""
        if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"An image of {width} x {height} pixels is too thin: one side may be at most "
                f"{MAX_ASPECT_RATIO} times the other."
            )
        if rgb is not None and len(rgb) != 3 * width * height:
            raise ValueError(f"{len(rgb)} bytes are not an image of {width} x {height} pixels.")
        self._context, self._row_width = context, row_width
        self._chunks = _split(context, width, height, rgb)
        self._tiles: list[tuple[int, Tile]] = []
        parts: list[Tile | int] = []
        for index in range(mtmd.mtmd_input_chunks_size(self._chunks)):
            chunk = mtmd.mtmd_input_chunks_get(self._chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                parts += tokens[: count.value]
            else:
                parts.append(tile := self._tile_of(chunk))
                self._tiles.append((chunk, tile))
        self.parts = tuple(parts)
        if llama.LLAMA_TOKEN_NULL in parts:
            self.close()
            raise ValueError("The model's vocabulary lacks a token that marks an image's parts.")

    def _tile_of(self, chunk: int) -> Tile:
        num_rows = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        columns = None
        if mtmd.mtmd_decode_use_mrope(self._context):
            columns = _position(chunk, 0, num_rows - 1)[2] + 1
        return Tile(num_rows, columns, not mtmd.mtmd_decode_use_non_causal(self._context, chunk))

    def has_known_positions(self) -> bool:
        """Returns whether mtmd puts each row where its `Tile` says."""
        for chunk, tile in self._tiles:
            start, rows = _TRIAL_START, range(tile.num_rows)
            if columns := tile.columns:
                expected = [(start, start + row // columns, start + row % columns) for row in rows]
                length = max(columns, -(-tile.num_rows // columns))
            else:
                expected = [(start + row,) * 3 for row in rows]
                length = tile.num_rows
            positions = [_position(chunk, start, row) for row in rows]
            if (positions, mtmd.mtmd_input_chunk_get_n_pos(chunk)) != (expected, length):
                return False
        return True

    def encode(self, index: int) -> NDArray[np.float32]:
        """Returns the rows of the tile with this index among the tiles. Raises ModelFailed."""
        chunk, tile = self._tiles[index]
        if mtmd.mtmd_encode_chunk(self._context, chunk):
            raise ModelFailed(f"the image could not be encoded: {last_errors()}")
        rows = np.empty((tile.num_rows, self._row_width), np.float32)
        ctypes.memmove(rows.ctypes.data, mtmd.mtmd_get_output_embd(self._context), rows.nbytes)
        if not np.isfinite(rows).all():
            raise ModelFailed("the projector gave numbers that are not finite")
        return rows

    def close(self) -> None:
        """Frees the tiles. Later calls do nothing."""
        mtmd.mtmd_input_chunks_free(self._chunks)
        self._chunks, self._tiles = None, []


def _split(context: int | None, width: int, height: int, rgb: bytes | None) -> int | None:
    """Returns mtmd's chunks for one picture, which the caller must free."""
    bitmap = mtmd.mtmd_bitmap_init(
        width, height, ctypes.cast(c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
    )
    chunks: int = mtmd.mtmd_input_chunks_init()
    part = ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap))
    failed = mtmd.mtmd_tokenize_from_parts(context, chunks, ctypes.pointer(part), 1, False)
    mtmd.mtmd_bitmap_free(bitmap)
    if failed:
        mtmd.mtmd_input_chunks_free(chunks)
        raise ValueError(f"An image of {width} x {height} pixels is refused: {last_errors()}.")
    return chunks


def _position(chunk: int, start: int, row: int) -> tuple[int, int, int]:
    """Returns a row's position in time, from the top and from the left."""
    tokens = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    position = mtmd.mtmd_image_tokens_get_decoder_pos(tokens, start, row)
    return position.t, position.y, position.x
