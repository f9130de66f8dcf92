"""An image's KV is the same however it is cut up, shared, saved or mistaken for another's."""

import asyncio
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine import scheduler
from sdcpd.engine.kernels.binary import supported_variants
from tests.engine.test_mixed_load import NUM_SEEDS, attach_once, engine_process, run_mixes
from tests.support.mixed_load_with_images import MixedLoadWithImages
from tests.support.real_engine import in_new_process
from tests.support.tiny_gguf import write_gguf

__all__ = ["engine_process"]

pytestmark = pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")

BRANCHES = {"shared a prefix", "preempted", "memory hit", "collision", "saved a part of a tile"}
CASES = [
    ("llama", {}),
    ("qwen3vl", {"has_grids": True}),
    ("qwen35", {"has_grids": True}),
    ("gemma3", {"is_causal": False}),
    ("gemma3", {"is_causal": False, "window_only": True}),
    ("gemma4", {"is_causal": False, "window_only": True}),
]


def write_model(folder, family):
    return write_gguf(folder / "model.gguf", family, num_layers=6 if family == "gemma3" else 4)


@pytest.mark.timeout(900 * NUM_SEEDS)
@pytest.mark.parametrize(("family", "options"), CASES, ids=str)
def test_every_session_gets_the_logits_that_it_gets_alone(
    engine_process, tmp_path, family, options
):
    has_checkpoints = family == "qwen35" or "window_only" in options
    expected = BRANCHES | ({"loaded a checkpoint"} if has_checkpoints else set())
    path = write_model(tmp_path, family)
    run = partial(run_mixes, path, expected, MixedLoadWithImages, **options)
    assert engine_process.submit(run).result().keys() >= expected


class ReturningChat(MixedLoadWithImages):
    """A chat of two grids comes back after its slot has lost all that follows them."""

    async def _client(self):
        if self.seen["returned"]:
            return
        self.seen["returned"] += 1
        pool, model = self._worker.scheduler.pool, self._loaded.llama
        start = [*self._tile((6, 7)), 20, 21, *self._tile((6, 7)), 22]
        prompt, answer = start + self._message(60), self._message(2)
        while not any(slot.num_saved for slot in pool.slots):
            await self._session(prompt, answer)
            await asyncio.sleep(1)
        for slot in pool.slots:
            pool.truncate(slot, len(start))
        self._count(model, "load", "loaded blocks", lambda *_: True)
        self._count(model, "truncate", "lost a grid", lambda kept, _, asked: kept < asked)
        for _ in range(3):  # A session may choose to use no cache.
            await self._session(prompt, answer)


def return_to_a_chat(path):
    return ReturningChat(path, attach_once("auto"), 1, has_grids=True).run()


def test_a_block_that_begins_inside_a_grid_costs_a_slot_none_that_it_holds(
    engine_process, tmp_path
):
    seen = engine_process.submit(return_to_a_chat, write_model(tmp_path, "qwen3vl")).result()
    assert seen["loaded blocks"] and not seen["lost a grid"]


def run_llama_cpps_kernels(path):
    return MixedLoadWithImages(path, attach_once("off"), 0, has_grids=True, tolerance=0.05).run()


def test_a_grid_is_also_cut_into_blocks_where_values_are_transposed(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "qwen3vl", num_layers=4, kind=Type.F32)
    seen = in_new_process(run_llama_cpps_kernels, path)
    assert seen["saved a part of a tile"] and seen["memory hit"] + seen["disk hit"]


def in_small_chunks(*arguments, next_chunk=scheduler.next_chunk):
    chunk = next_chunk(*arguments)
    return replace(chunk, tokens=chunk.tokens[:32]) if chunk.image else chunk


def run_with_fault(path, name, fault):
    with mock.patch(name, fault):
        for seed in range(20):
            MixedLoadWithImages(path, attach_once("auto"), seed, is_causal=False).run()


def find_no_foreign(self, held):
    return None


def test_the_mix_catches_images_that_are_told_apart_by_their_ids_alone(engine_process, tmp_path):
    fault = ("sdcpd.engine.kv.images.SessionImages.first_foreign", find_no_foreign)
    with pytest.raises(AssertionError, match="wrong logits"):
        engine_process.submit(run_with_fault, write_model(tmp_path, "gemma3"), *fault).result()


def test_the_mix_catches_rows_that_are_parted_though_not_causal(engine_process, tmp_path):
    fault = ("sdcpd.engine.scheduler.next_chunk", in_small_chunks)
    with pytest.raises(AssertionError, match="wrong logits"):
        engine_process.submit(run_with_fault, write_model(tmp_path, "gemma3"), *fault).result()
