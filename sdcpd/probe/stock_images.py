"""Reads prompts with images in llama.cpp's own way, as a reference for ours.

mtmd's helpers decode the file, encode it and place its rows, on one core and ggml's kernels.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdcpd.engine import library
from sdcpd.engine.library import llama
from sdcpd.engine.projector import mtmd
from sdcpd.errors import UserError
from sdcpd.protocol.sampling import Logits

# Texts, and the files of the images between them.
Prompt = Sequence[str | bytes]
# It is also the size of a pass, so no image is cut in two.
CONTEXT = 1024


def stock_logits(model: Path, projector: Path, prompt: Prompt, answer: Sequence[int]) -> Logits:
    with contextlib.closing(StockReader(model, projector)) as reader:
        return reader.logits(prompt, answer)[1]


class StockReader:
    """Use it in a process that has not attached our kernels. Its methods raise UserError."""

    def __init__(self, model: Path, projector: Path) -> None:
        self.model = library.open_model(model, use_extra_bufts=False)
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = CONTEXT
        params.n_threads = params.n_threads_batch = 1
        self.context = llama.llama_init_from_model(self.model, params)
        mtmd.mtmd_helper_log_set(library.log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.use_gpu, params.warmup = 1, False, False
        self.projector = mtmd.mtmd_init_from_file(os.fsencode(projector), self.model, params)
        _require(self.context and self.projector)

    def logits(self, prompt: Prompt, answer: Sequence[int]) -> tuple[int, Logits]:
        """Returns the prompt's count of tokens, and the logits before each of the answer's."""
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)
        with self._split(prompt) as chunks:
            num_tokens = mtmd.mtmd_helper_get_n_tokens(chunks)
            self.read(chunks)
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        rows = np.empty((len(answer), size), np.float32)
        for row, token in zip(rows, answer, strict=True):
            row[:] = llama.llama_get_logits_ith(self.context, -1)[:size]
            tokens = (llama.llama_token * 1)(token)
            _require(not llama.llama_decode(self.context, llama.llama_batch_get_one(tokens, 1)))
        return num_tokens, rows

    def read(self, chunks: Any) -> None:
        end = ctypes.byref(llama.llama_pos())
        _require(
            not mtmd.mtmd_helper_eval_chunks(
                self.projector, self.context, chunks, 0, 0, CONTEXT, True, end
            )
        )

    def close(self) -> None:
        mtmd.mtmd_free(self.projector)
        llama.llama_free(self.context)
        llama.llama_model_free(self.model)

    @contextlib.contextmanager
    def _split(self, prompt: Prompt) -> Iterator[Any]:
        marker = mtmd.mtmd_default_marker()
        text = b"".join(part.encode() if isinstance(part, str) else marker for part in prompt)
        marked = mtmd.mtmd_input_text(text, len(text), add_special=True, parse_special=True)
        bitmaps = [self._decode(part) for part in prompt if isinstance(part, bytes)]
        array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
        chunks = mtmd.mtmd_input_chunks_init()
        try:
            _require(
                not mtmd.mtmd_tokenize(
                    self.projector, chunks, ctypes.byref(marked), array, len(array)
                )
            )
            yield chunks
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            for bitmap in bitmaps:
                mtmd.mtmd_bitmap_free(bitmap)

    def _decode(self, file: bytes) -> Any:
        data = (ctypes.c_uint8 * len(file)).from_buffer_copy(file)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self.projector, data, len(file), False)
        _require(bitmap)
        return bitmap


def _require(has_worked: object) -> None:
    if not has_worked:
        raise UserError(f"The reference for images failed: {library.last_errors()}")
