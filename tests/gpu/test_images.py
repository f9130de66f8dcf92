"""Images that are encoded and read on the GPU, against llama.cpp's own way on the CPU."""

import pytest

from tests.support.gpu import GpuDaemon
from tests.support.stock_images import (
    CHATS,
    TOLERANCE,
    fresh_process,
    reading_by,
    stock_reading,
    write_pair,
)

# M-RoPE with deepstack rows and beside a recurrent state, and rows that are not causal.
FAMILIES = ("qwen3vl", "qwen35", "gemma4")
CHAT = CHATS["two images"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {name: write_pair(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, pairs):
    models = {name: (model, {"gpu_layers": "all"}) for name, (model, _) in pairs.items()}
    with GpuDaemon(tmp_path_factory.mktemp("images"), models, max_loaded_models=1) as running:
        yield running


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logprobs_are_the_cpus(daemon, pairs, family):
    daemon.current = family
    ours = reading_by(daemon, CHAT)
    workers = daemon.pids("verifier", "image encoder")
    assert len(workers) == 2 and workers <= daemon.pids_on_gpu()
    with fresh_process() as process:
        expected = process.submit(stock_reading, pairs[family], CHAT, ours.text).result()
    # A real GPU may also add in float16. Every mistake that the CPU's tests try is beyond this.
    assert ours.distance(expected) < 3 * TOLERANCE
