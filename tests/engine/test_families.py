"""Generated models of today's families, on our kernels and on llama.cpp's."""

import contextlib
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.library import llama
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk, ModelFailed
from sdcpd.engine.rollback.recurrent import RecurrentModel
from sdcpd.models.identity import identify
from tests.support.families import FAMILIES
from tests.support.real_engine import attach, feed, in_new_process
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")

TOKENS = np.random.default_rng(0).integers(10, 200, 90).tolist()
RECURRENT = ["qwen35", "qwen35moe", "lfm2", "lfm2 windowed", "mamba"]
SNAPSHOTS = 3
BLOCK_TOKENS = 16
# Threads, and rows in a pass.
SCHEDULES = ((2, 1), (1, 3), (3, 90))


def compare_kernels(path):
    theirs = feed(LlamaModel(path, attach("off"), 256, 1, 2), TOKENS, 40)
    kernels = attach("auto")
    ours = [feed(LlamaModel(path, kernels, 256, 1, n), TOKENS, rows) for n, rows in SCHEDULES]
    return theirs, ours, kernels.why_inexact


@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_logits_are_llama_cpps_and_the_same_bits_in_any_slices(tmp_path, family):
    # In floats, since rounding activations to 8 bits would magnify the least difference.
    path = write_gguf(tmp_path / "model.gguf", family, kind=Type.F32)
    theirs, ours, why_inexact = in_new_process(compare_kernels, path)
    assert why_inexact is None
    assert np.median(np.abs(ours[0] - theirs).max(axis=1)) < 0.03 * theirs.std()
    assert all(np.array_equal(logits, ours[0]) for logits in ours)


def test_a_type_that_our_kernels_lack_costs_only_identical_output(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", kinds={"ffn_down": Type.TQ2_0})
    theirs, ours, why_inexact = in_new_process(compare_kernels, path)
    assert "type or shape" in why_inexact
    assert np.std(ours[0] - theirs) < 0.2 * theirs.std()


def is_one_piece(path):
    kernels = attach("auto")
    feed(LlamaModel(path, kernels, 256, 2, 1), TOKENS, 40)
    return kernels.does_all_work


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", True), ("gemma3", True), ("lfm2", False)]
)
def test_a_dense_models_pass_leaves_ggml_no_work_for_threads(tmp_path, family, expected):
    assert in_new_process(is_one_piece, write_gguf(tmp_path / "model.gguf", family)) == expected


def sizes_in_llama_cpp(path):
    model = LlamaModel(path, attach("off"), 256, 1, 1)
    sizes = []
    for start in (0, 10):
        feed(model, TOKENS[start : start + 10], 10, start=start)
        state = model.get_state(0) if model.is_recurrent else b""
        sizes.append(np.array([len(model.save(0, 0, start + 10)), len(state)]))
    kv_per_token, state_per_token = (sizes[1] - sizes[0]) / 10
    return kv_per_token, state_per_token, sizes[0][1] - 10 * state_per_token


@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_memory_is_counted_as_llama_cpp_allocates_it(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", family)
    file = identify(path, "model", tmp_path)
    per_token, state_per_token, state = sizes_in_llama_cpp(path)
    # What llama.cpp saves has a few bytes of description besides.
    assert 0 <= per_token - file.kv_bytes_per_token <= 48
    assert 0 <= state - file.state_bytes <= 256
    assert state_per_token == 0


def play_at_random(path, seed):
    """Sessions that draft, fork, save and load, each checked against plain decoding of its text."""
    kernels = attach("auto")
    plain = LlamaModel(path, kernels, 512, 1, 1)
    model = RecurrentModel(LlamaModel(path, kernels, 2048, 4, 2, num_snapshots=SNAPSHOTS), 6)
    assert model.passes_self_check()
    random = np.random.default_rng(seed)
    texts = [[] for _ in range(4)]
    ways_back = set()

    def cut(index, length):
        before, promised = len(texts[index]), model.reachable(index, length)
        del texts[index][model.truncate(index, length) :]
        assert len(texts[index]) == promised
        if 0 < promised < before:
            ways_back.add("checkpoint" if promised < length else "exactly")

    for _ in range(80):
        chunks = []
        for index in random.permutation(4)[: random.integers(1, 5)].tolist():
            start, count = len(texts[index]), int(random.choice([1, 2, 3, 4, 4, 6, 14]))
            tokens = random.integers(10, 200, count).tolist()
            num_logits = int(random.choice([count, count, min(count, 2), 0]))
            first_guess = start + count - num_logits + 1 if num_logits else None
            chunks.append(
                Chunk(index, start, tokens, num_logits, first_guess, random.random() < 0.2)
            )
        for chunk, logits in zip(chunks, model.forward(chunks), strict=True):
            text = texts[chunk.sequence] = texts[chunk.sequence] + chunk.tokens
            plain.truncate(0, 0)
            (expected,) = plain.forward([Chunk(0, 0, text, len(logits))])
            assert np.array_equal(logits, expected), "wrong logits"
        # Not only those of this pass, and so sometimes too late for a snapshot.
        for index, text in enumerate(texts):
            if random.random() < 0.5:
                cut(index, max(0, len(text) - int(random.integers(0, 4))))
        source, other = random.permutation(4)[:2].tolist()
        action = random.random()
        if action < 0.3 or len(texts[other]) > 150:
            cut(other, 0)
        if action < 0.15:
            length = max(0, len(texts[source]) - int(random.choice([0, 0, 2, 9])))
            texts[other] = texts[source][: model.share_prefix(source, other, length)]
            ways_back.add("shared" if texts[other] else "not shared")
        elif action < 0.3 and (end := max(model.checkpoints(source), default=0)) > 1:
            *blocks, last = pairwise([*range(0, end, BLOCK_TOKENS), end])
            assert all(model.load(other, model.save(source, *block)) for block in blocks)
            assert model.load_checkpoint(other, end, model.save_checkpoint(source, *last))
            texts[other] = texts[source][:end]
            ways_back.add("loaded")
        for index, text in enumerate(texts):
            if len(text) > 200:
                cut(index, 0)
    return ways_back


@pytest.mark.parametrize("family", RECURRENT)
def test_every_way_back_gives_the_logits_of_plain_decoding(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", family)
    assert in_new_process(play_at_random, path, 0) >= {"checkpoint", "exactly", "shared", "loaded"}


def play_into_a_trap(path, trap):
    """As `play_at_random`, with one of the two precautions in recurrent.py taken out."""
    decode, share = RecurrentModel._decode, RecurrentModel.share_prefix

    def decode_and_trust_old_snapshots(self, chunks):
        self._drop_padding()
        old = [sequence.snapshots_from for sequence in self._sequences]
        results = decode(self, chunks)
        for index in {0, 1, 2, 3} - {chunk.sequence for chunk in chunks}:
            self._sequences[index].snapshots_from = old[index]
        return results

    def share_by_copying(self, source, empty, length):
        if not 0 < length == self._sequences[source].length:
            return share(self, source, empty, length)
        self._drop_padding()
        llama.llama_memory_seq_cp(self._model._memory, source, empty, -1, -1)
        self._sequences[empty].length, self._sequences[source].snapshots_from = length, None
        return length

    if trap == "moved snapshots":
        RecurrentModel._decode = decode_and_trust_old_snapshots
    else:
        RecurrentModel.share_prefix = share_by_copying
        RecurrentModel.passes_self_check = lambda self: True
    for seed in range(10):
        with contextlib.suppress(ModelFailed):  # sometimes llama.cpp does refuse
            play_at_random(path, seed)


@pytest.mark.parametrize("trap", ["moved snapshots", "a copy after a rollback"])
def test_that_test_catches_both_of_llama_cpps_silent_errors(tmp_path, trap):
    with pytest.raises(AssertionError, match="wrong logits"):
        in_new_process(play_into_a_trap, write_gguf(tmp_path / "model.gguf", "qwen35"), trap)


def check_a_model_that_forgets_its_state(path):
    model = RecurrentModel(LlamaModel(path, attach("off"), 256, 2, 1), 4)
    is_sound = model.passes_self_check()
    get_state = model._model.get_state
    model._model.get_state = lambda sequence: get_state(sequence)[:-2000] + bytes(2000)
    return is_sound, model.passes_self_check()


def test_the_self_check_notices_a_state_that_does_not_come_back_whole(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "lfm2")
    assert check_a_model_that_forgets_its_state(path) == (True, False)
