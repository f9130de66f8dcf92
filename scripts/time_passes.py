"""Times a model's forward pass by rows and context: python time_passes.py MODEL.gguf [auto|off]"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.models.identity import identify

ROWS, CONTEXTS, REPEATS, SLICE = (1, 2, 3, 4, 8, 16), (128, 2048), 15, 128

path, setting = Path(sys.argv[1]), "".join(sys.argv[2:]) or "auto"
threads = psutil.cpu_count(logical=False) or 1
with tempfile.TemporaryDirectory() as folder:
    kernels = attach_kernels(setting, identify(path, "model", Path(folder)).matrix_bytes)
model = LlamaModel(path, kernels, max(CONTEXTS) + SLICE, 1, threads)
as_large_as_the_file = np.array_split(np.ones(path.stat().st_size // 8, np.int64), threads)
random = np.random.default_rng(0)


def pass_ms(context: int, rows: int) -> float:
    chunk = Chunk(0, context, random.integers(model.vocabulary_size, size=rows).tolist(), rows)
    started = time.perf_counter()
    model.forward([chunk])
    return 1000 * (time.perf_counter() - started)


def reading_ms() -> float:
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(np.max, as_large_as_the_file))
        return 1000 * (time.perf_counter() - started)


print(f"{kernels}, {threads} threads; median ms")
for filled, context in zip((0, *CONTEXTS), CONTEXTS, strict=False):
    for start in range(filled, context, SLICE):
        pass_ms(start, SLICE)
    times: dict[str, list[float]] = {}
    for _ in range(REPEATS):
        times.setdefault("reading memory", []).append(reading_ms())
        for rows in ROWS:
            times.setdefault(f"{rows} rows", []).append(pass_ms(context, rows))
            model.truncate(0, context)
    print(f"context {context}:", ", ".join(f"{k} {median(v):.0f}" for k, v in times.items()))
