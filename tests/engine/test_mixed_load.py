"""A position's logits do not depend on what other sessions do, in any generated family."""

import functools
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.llama import LlamaModel
from sdcpd.models.memory_needs import WINDOW_PERIODS
from tests.support.families import FAMILIES
from tests.support.mixed_load import MixedLoad
from tests.support.real_engine import attach, in_new_process
from tests.support.tiny_gguf import LAYERS, write_gguf

pytestmark = pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")

NUM_SEEDS = int(os.environ.get("MIXED_LOAD_SEEDS", "1"))
SPARE_SEEDS = 8
# Each family, and whether its windowed layers keep only their windows.
MODELS = [(name, False) for name in (*LAYERS, *FAMILIES)] + [(n, True) for n in WINDOW_PERIODS]
EVERY_MODELS_BRANCHES = {
    "partly accepted",
    "shared a prefix",
    "preempted",
    "memory hit",
    "disk hit",
    "failed pass",
}
CHECKPOINTS_BRANCHES = {"back to a checkpoint", "loaded a checkpoint"}

attach_once = functools.cache(attach)


@pytest.fixture(scope="module")
def engine_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def run_mixes(path, branches, mix=MixedLoad, **options):
    """Runs NUM_SEEDS mixes, and a few more if one of the `branches` has yet to be taken."""
    seen = Counter()
    for seed in range(NUM_SEEDS + SPARE_SEEDS):
        if seed >= NUM_SEEDS and seen.keys() >= branches:
            break
        try:
            seen += mix(path, attach_once("auto"), seed, **options).run()
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


@pytest.mark.timeout(900 * NUM_SEEDS)
@pytest.mark.parametrize(("family", "window_only"), MODELS)
def test_every_session_gets_the_logits_that_it_gets_alone(
    engine_process, tmp_path, family, window_only
):
    path = write_gguf(tmp_path / "model.gguf", family, num_layers=6 if family == "gemma3" else 4)
    has_snapshots = family.startswith(("qwen35", "lfm2"))
    expected = set(EVERY_MODELS_BRANCHES)
    if has_snapshots or window_only or family in ("mamba", "plamo2"):
        expected |= CHECKPOINTS_BRANCHES
    if has_snapshots:
        expected.add("padded")
    seen = engine_process.submit(run_mixes, path, expected, window_only=window_only).result()
    assert seen.keys() == expected


@pytest.mark.timeout(900 * NUM_SEEDS)
@pytest.mark.parametrize(
    ("family", "branches"),
    [("qwen4exp", {"preempted", "padded", "back to a checkpoint"}), ("minimax-m3", set())],
)
def test_so_it_does_within_rounding_where_llama_cpp_copies_no_prefix(tmp_path, family, branches):
    # In floats, since rounding activations to 8 bits would magnify the least difference.
    path = write_gguf(tmp_path / "model.gguf", family, num_layers=4, kind=Type.F32)
    expected = branches | {"partly accepted", "failed pass"}
    seen = in_new_process(functools.partial(run_mixes, path, expected, tolerance=0.05))
    assert seen.keys() == expected


def run_without_twins(path):
    with mock.patch.object(LlamaModel, "_lend_to_twin"):
        return MixedLoad(path, attach_once("auto"), 0).run()


@pytest.mark.parametrize("family", ["lfm2 windowed", "gemma2"])
def test_the_mix_catches_a_window_whose_cells_are_overwritten(engine_process, tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", family, num_layers=4)
    with pytest.raises(AssertionError, match="wrong logits"):
        engine_process.submit(run_without_twins, path).result()
