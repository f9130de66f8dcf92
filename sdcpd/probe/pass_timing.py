"""Times a model's passes in turns with their bounds: a plain read, and the arithmetic alone."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from gguf import GGML_QUANT_SIZES

from sdcpd.config.tuning import Tuning
from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.kernels.native import WEIGHT_TYPES, Type
from sdcpd.engine.kernels.stopwatch import Stopwatch
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.errors import UserError
from sdcpd.models.gguf_header import read_header
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.kv_sizes import MAX_PASS_ROWS
from sdcpd.models.mtp import COMMON_TOKENS
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.planning.tuning_trial import READINGS

# The most that is read at once. A larger model's read is scaled up from it.
MAX_READ_BYTES = 1 << 30
MIN_MEMORY_BYTES = 256 << 20
READS_OF_EACH_WAY = 3
# A thread's part of the matrix whose arithmetic is timed. It stays in the second-level cache.
CACHED_WEIGHTS = 1 << 17
# Packing pads a K-quant's scales by less than this many bits a weight.
PACKING_BITS = 0.5


def time_passes(
    path: Path,
    threads: int,
    tuning: Tuning,
    kv_bytes_per_token: int,
    context: int,
    rows: Sequence[int],
    num_rounds: int,
    is_drafter: bool,
) -> dict[str, list[float]]:
    """Returns each round's seconds, under "read", and "pass N" and "arithmetic N" for N rows.

    The read is of the weights and the KV that a pass needs, in the quickest way that is found. The
    arithmetic is that of the matrices, on weights that are in the cache; attention's is left out.
    """
    keep_to_performance_cores(threads)
    kernels = attach_kernels("auto", tuning=tuning, fixed_threads=True)
    if kernels.ours is None:
        raise UserError(f"Only passes on our kernels are timed, and {kernels.reason}.")
    model = LlamaModel(path, kernels, context + max(rows), 1, threads)
    if is_drafter:
        model.weigh_only_likely_tokens()
    text = [position % min(COMMON_TOKENS, model.vocabulary_size) for position in range(context)]
    for start in range(0, context, MAX_PASS_ROWS):
        model.forward([Chunk(0, start, text[start : start + MAX_PASS_ROWS], 1)])

    weights = _weights_of_a_pass(path, COMMON_TOKENS if is_drafter else model.vocabulary_size)
    num_bytes = sum(count * _bits_of(kind) / 8 for kind, count in weights.items())
    num_bytes += context * kv_bytes_per_token
    read_bytes = min(int(num_bytes), MAX_READ_BYTES)
    watch = Stopwatch(kernels.ours.variant, threads, max(read_bytes, MIN_MEMORY_BYTES))
    quickest = min(
        (Tuning(*each) for each in READINGS * READS_OF_EACH_WAY),
        key=lambda way: watch.read(way, read_bytes),
    )

    def time_pass(count: int) -> float:
        # The first pass of a size also builds its graph, which later ones of that size reuse.
        for _ in range(2):
            # This drives the weights out of the caches, as the read's are, and sets the tuning.
            watch.read(tuning, MIN_MEMORY_BYTES)
            started = time.perf_counter()
            model.forward([Chunk(0, context, list(range(count)), count, text=text)])
            elapsed = time.perf_counter() - started
            model.truncate(0, context)
        return elapsed

    def time_arithmetic(count: int) -> float:
        size = CACHED_WEIGHTS * threads
        return sum(
            watch.matmul(tuning, kind, size, _bits_of(kind) + PACKING_BITS, count, total // size)
            for kind, total in weights.items()
        )

    timers: dict[str, Callable[[], float]] = {
        "read": lambda: watch.read(quickest, read_bytes) * num_bytes / read_bytes
    }
    for count in rows:
        timers[f"pass {count}"] = partial(time_pass, count)
        timers[f"arithmetic {count}"] = partial(time_arithmetic, count)
    rounds = [[timer() for timer in timers.values()] for _ in range(num_rounds)]
    return dict(zip(timers, map(list, zip(*rounds, strict=True)), strict=True))


def _bits_of(kind: Type) -> float:
    block_length, block_bytes = GGML_QUANT_SIZES[kind]
    return 8 * block_bytes / block_length


def _weights_of_a_pass(path: Path, most_logits: int) -> Counter[Type]:
    """Counts the weights of a dense model's matrices by type. Raises UserError for experts."""
    tensors = {t.name: t for part in part_paths(path) for t in read_header(part).tensors}
    output = tensors.get("output.weight") or tensors["token_embd.weight"]
    weights = Counter({Type(output.kind): output.shape[0] * min(output.shape[1], most_logits)})
    for name, tensor in tensors.items():
        if "_exps" in name:
            raise UserError("A pass of a mixture of experts reads no fixed count of bytes.")
        if name.startswith("blk.") and len(tensor.shape) == 2:
            weights[Type(tensor.kind)] += math.prod(tensor.shape)
    if lacking := weights.keys() - WEIGHT_TYPES.keys():
        raise UserError(f"Our kernels lack {min(lacking).name}, so its arithmetic cannot be timed.")
    return weights
