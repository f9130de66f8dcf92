"""Times a model's forward pass by rows and context: python time_passes.py MODEL.gguf [KERNELS]

Beside them it times a plain read of as many bytes as a pass reads: the weights and the KV.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.planning.hardware import default_threads

ROWS, CONTEXTS, REPEATS, SLICE = (1, 2, 4, 8, 16), (128, 2048), 9, 128

path, setting = Path(sys.argv[1]), "".join(sys.argv[2:]) or "auto"
threads = default_threads()
kernels = attach_kernels(setting)
model = LlamaModel(path, kernels, max(CONTEXTS) + SLICE, 1, threads)
random = np.random.default_rng(0)


def pass_ms(context: int, rows: int, num_logits: int) -> float:
    tokens = random.integers(model.vocabulary_size, size=rows).tolist()
    started = time.perf_counter()
    model.forward([Chunk(0, context, tokens, num_logits)])
    return 1000 * (time.perf_counter() - started)


def reading_ms(parts: list[np.ndarray]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(np.max, parts))
        return 1000 * (time.perf_counter() - started)


print(f"{kernels}, {threads} threads; median ms")
for filled, context in zip((0, *CONTEXTS), CONTEXTS, strict=False):
    for start in range(filled, context, SLICE):
        pass_ms(start, SLICE, 1)
    num_bytes = path.stat().st_size + len(model.save(0, 0, context) or b"")
    memory = np.array_split(np.ones(num_bytes // 8, np.int64), threads)
    times: dict[str, list[float]] = {}
    for _ in range(REPEATS):
        times.setdefault("reading", []).append(reading_ms(memory))
        for rows in ROWS:
            times.setdefault(f"{rows} rows", []).append(pass_ms(context, rows, rows))
            model.truncate(0, context)
    print(f"context {context}:", ", ".join(f"{k} {median(v):.1f}" for k, v in times.items()))
