"""A GGUF model running on llama.cpp."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.engine.library import has_gpu, last_errors, llama, open_model
from sdcpd.engine.model import MAX_PASS_ROWS, Chunk, ModelFailed
from sdcpd.errors import UserError
from sdcpd.protocol.sampling import Logits

# What our kernels leave to ggml in such a pass takes less time than starting its threads would.
LIGHT_PASS_ROWS = 8


class LlamaModel:
    """Implements Model. Not safe for two threads at once."""

    def __init__(
        self, path: Path, kernels: KernelPath, capacity: int, num_sequences: int, threads: int
    ) -> None:
        ours = kernels.ours
        # Weights that llama.cpp has repacked for itself would be out of our kernels' reach.
        self._model = model = open_model(path, use_extra_bufts=not ours, n_gpu_layers=-1)
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise UserError(f"{path} does not generate text token by token; choose a chat model.")

        params = llama.llama_context_default_params()
        params.n_ctx = capacity
        params.n_batch = params.n_ubatch = MAX_PASS_ROWS
        params.n_seq_max = num_sequences
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = params.swa_full = params.no_perf = True
        if ours:
            ours.use_threads(threads)
            # On AUTO, llama.cpp would turn it off on seeing it claimed by an accelerator.
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        elif not has_gpu():
            # Its CPU flash attention is the slower choice for a few rows over a long context.
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = llama.llama_init_from_model(model, params)
        if not self._context:
            raise UserError(
                f"{path} could not be given a context of {capacity} tokens: {last_errors()}. "
                "Try a smaller --context."
            )
        self._memory = llama.llama_get_memory(self._context)
        if not self._memory:
            raise UserError(f"{path} is an embedding model, not one that generates text.")
        self._batch = llama.llama_batch_init(MAX_PASS_ROWS, 0, 1)
        self._window: int = llama.llama_model_n_swa(model)

        self.vocabulary_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.capacity = capacity
        self.busy_s = 0.0
        self.num_sequences = num_sequences
        self.can_cut_back = not (
            llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
        )
        self.is_exact = kernels.does_all_sums and self.can_cut_back
        self._threads = threads

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        batch = self._batch
        batch.n_tokens = sum(len(chunk.tokens) for chunk in chunks)
        if batch.n_tokens > MAX_PASS_ROWS:
            raise ModelFailed(f"{batch.n_tokens} rows do not fit in one pass")
        row = 0
        for chunk in chunks:
            first_with_logits = len(chunk.tokens) - chunk.num_logits
            for offset, token in enumerate(chunk.tokens):
                batch.token[row] = token
                batch.pos[row] = chunk.start + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = chunk.sequence
                batch.logits[row] = offset >= first_with_logits
                row += 1
        is_light = self.is_exact and batch.n_tokens <= LIGHT_PASS_ROWS
        threads = 1 if is_light else self._threads
        llama.llama_set_n_threads(self._context, threads, threads)
        started = time.perf_counter()
        status = llama.llama_decode(self._context, batch)
        llama.llama_synchronize(self._context)
        self.busy_s += time.perf_counter() - started
        if status:
            raise ModelFailed(f"llama_decode returned {status}: {last_errors()}")

        results = [np.empty((c.num_logits, self.vocabulary_size), np.float32) for c in chunks]
        address = ctypes.cast(llama.llama_get_logits(self._context), ctypes.c_void_p).value or 0
        for logits in results:
            ctypes.memmove(logits.ctypes.data, address, logits.nbytes)
            address += logits.nbytes
        return results

    def truncate(self, sequence: int, length: int) -> int:
        if length > 0 and self.can_cut_back:
            removed = llama.llama_memory_seq_rm(self._memory, sequence, length, -1)
            # A sliding-window cache reuses old positions, which a shorter sequence may need again.
            oldest = llama.llama_memory_seq_pos_min(self._memory, sequence)
            if removed and 0 <= oldest <= max(0, length - self._window):
                return length
        if not llama.llama_memory_seq_rm(self._memory, sequence, -1, -1):
            raise ModelFailed("llama.cpp could not clear a sequence")
        return 0

    def share_prefix(self, source: int, empty: int, length: int) -> int:
        if not self.can_cut_back:
            return 0
        llama.llama_memory_seq_cp(self._memory, source, empty, 0, length)
        return self.truncate(empty, length)

    def time_pass(self, num_rows: int, num_logits: int | None = None) -> float:
        """Seconds for one pass, on sequence 0, which must be empty and is left so."""
        tokens = [row % self.vocabulary_size for row in range(num_rows)]
        started = time.perf_counter()
        self.forward([Chunk(0, 0, tokens, num_logits or num_rows)])
        elapsed = time.perf_counter() - started
        self.truncate(0, 0)
        return elapsed

    def measure_pass_costs(self, max_rows: int) -> tuple[int, ...]:
        """Microseconds for passes of 1 to `max_rows` rows."""
        sizes = sorted({size for size in (1, 2, 3, 4, 5, 8, max_rows) if size <= max_rows})
        # Interference only ever adds time, so the least of a few interleaved runs is the truest.
        seconds = np.min([[self.time_pass(size) for size in sizes] for _ in range(3)], axis=0)
        rising = np.minimum.accumulate(seconds[::-1])[::-1]
        costs = np.interp(range(1, max_rows + 1), sizes, rising)
        return tuple(max(1, round(1e6 * cost)) for cost in costs)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)
