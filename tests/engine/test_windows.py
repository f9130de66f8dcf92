"""Windowed layers that keep only their windows, against the same model with all of its KV."""

import numpy as np
import pytest

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.library import _listeners
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk, ModelFailed
from sdcpd.engine.rollback import windowed
from sdcpd.engine.rollback.windowed import WindowedModel
from sdcpd.models.identity import identify
from sdcpd.models.kv_sizes import MARGIN_TOKENS, MAX_PASS_ROWS, num_window_cells
from tests.support.real_engine import attach, feed, in_new_process
from tests.support.tiny_gguf import WINDOW, write_gguf

WINDOWED = ["gemma3", "gemma4", "gpt-oss"]
NUM_SEQUENCES = 4
WAYS_BACK = {"exactly", "checkpoint", "shared a window", "shared a checkpoint", "loaded"}


class Player:
    """Sequences that draft, fork, save and load at random, mirrored in a model with full KV."""

    def __init__(self, path, kernels, seed):
        self.model = WindowedModel(
            LlamaModel(path, kernels, 4096, NUM_SEQUENCES, 1, window_only=True), 8
        )
        assert self.model.passes_self_check()
        self.full = LlamaModel(path, kernels, 8192, NUM_SEQUENCES, 1)
        self.random = np.random.default_rng(seed)
        self.texts = [[] for _ in range(NUM_SEQUENCES)]
        # How far each sequence can go back whatever the others have done since.
        self.promised = [0] * NUM_SEQUENCES
        self.mirrored = [0] * NUM_SEQUENCES
        self.ways_back, self.num_rows = set(), 0

    def run_a_pass(self):
        random, chunks = self.random, []
        for index in random.permutation(NUM_SEQUENCES)[: random.integers(1, 4)].tolist():
            tokens = random.integers(10, 200, random.choice([1, 3, 17, 17, 70])).tolist()
            start, takes_checkpoint = len(self.texts[index]), random.random() < 0.25
            chunks.append(Chunk(index, start, tokens, 1, None, takes_checkpoint))
        for chunk, logits in zip(chunks, self.model.forward(chunks), strict=True):
            index = chunk.sequence
            text = self.texts[index] = self.texts[index] + chunk.tokens
            assert np.array_equal(logits, self.expected(index)), "wrong logits"
            self.promised[index] = max(self.promised[index], len(text) - MARGIN_TOKENS)
            self.num_rows += len(chunk.tokens)

    def expected(self, index):
        text = self.texts[index]
        start = self.full.truncate(index, self.mirrored[index])
        self.mirrored[index] = len(text)
        return feed(self.full, text[start:], MAX_PASS_ROWS, index, start)[-1:]

    def cut(self, index, length):
        text, reachable = self.texts[index], self.model.reachable(index, length)
        if length >= self.promised[index]:
            assert reachable == length, "the margin was lost"
        if WINDOW < reachable < len(text):
            self.ways_back.add("exactly" if reachable == length else "checkpoint")
        del text[self.model.truncate(index, length) :]
        assert len(text) == reachable
        self.promised[index] = min(self.promised[index], reachable)
        self.mirrored[index] = min(self.mirrored[index], reachable)

    def start_from(self, source, other, length, way):
        self.texts[other], self.promised[other] = self.texts[source][:length], length
        if length > WINDOW:
            self.ways_back.add(way)

    def play(self, num_passes):
        random, model = self.random, self.model
        for _ in range(num_passes):
            self.run_a_pass()
            # Not only those of this pass, so others have taken cells since the draft.
            for index, text in enumerate(self.texts):
                if random.random() < 0.3:
                    self.cut(index, max(0, len(text) - random.choice([1, 5, 16, 16, 16, 90])))
            source, other = random.permutation(NUM_SEQUENCES)[:2].tolist()
            action = random.random()
            if action < 0.15:
                self.cut(other, 0)
                asked = max(0, len(self.texts[source]) - int(random.choice([0, 9, 100])))
                length = model.share_prefix(source, other, asked)
                way = "shared a window" if length == asked else "shared a checkpoint"
                self.start_from(source, other, length, way)
            elif action < 0.22 and (end := max(model.checkpoints(source), default=0)) > 1:
                self.cut(other, 0)
                middle = int(random.integers(1, end))
                assert model.load(other, model.save(source, 0, middle))
                assert model.load_checkpoint(other, end, model.save_checkpoint(source, middle, end))
                self.start_from(source, other, end, "loaded")
        return self.ways_back, self.num_rows


def play(path, seed):
    return Player(path, attach("auto"), seed).play(90)


@pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")
@pytest.mark.parametrize("family", WINDOWED)
def test_every_way_back_gives_the_logits_of_full_kv(tmp_path, family):
    ways_back, num_rows = in_new_process(play, write_gguf(tmp_path / "model.gguf", family), 0)
    assert ways_back == WAYS_BACK
    assert num_rows > 4 * num_window_cells(WINDOW, NUM_SEQUENCES)


def draft_beside_a_long_prompt(path):
    """Sequence 0 ends in a draft from position 100, and sequence 1 has then taken every cell."""
    tokens = np.random.default_rng(0).integers(10, 200, 700).tolist()
    model = WindowedModel(LlamaModel(path, attach("off"), 1024, 2, 1, window_only=True), 4)
    feed(model, tokens[:116], 100)
    feed(model, tokens, 100, sequence=1)
    return model


def test_a_draft_can_be_taken_back_late_only_thanks_to_the_margin(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf", "gemma3")
    assert draft_beside_a_long_prompt(path).truncate(0, 100) == 100
    monkeypatch.setattr(windowed, "MARGIN_TOKENS", 0)
    model = draft_beside_a_long_prompt(path)
    assert model.reachable(0, 100) == 0
    model._cut(0, 100)
    with pytest.raises(ModelFailed, match="not whole"):
        model.forward([Chunk(0, 100, [7], 1)])


@pytest.mark.parametrize("family", WINDOWED)
def test_windows_are_counted_as_llama_cpp_allocates_and_saves_them(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", family)
    file, lines = identify(path, "model", tmp_path), []
    _listeners.append(lines.append)
    try:
        model = LlamaModel(path, attach("off"), 2048, 12, 1, window_only=True)
    finally:
        _listeners.pop()
    assert any(f" SWA KV cache, size = {num_window_cells(WINDOW, 12)} cells" in s for s in lines)
    feed(model, list(range(10, 30)), 20)
    in_window = (len(model.get_window(0, 0, 20)) - len(model.get_window(0, 0, 10))) / 10
    in_block = (len(model.save(0, 0, 20)) - len(model.save(0, 0, 10))) / 10
    # What llama.cpp saves has a few bytes of description besides.
    assert file.window == model.window
    assert 0 <= in_window - file.window_bytes_per_token <= 24
    assert 0 <= in_block - (file.kv_bytes_per_token - file.window_bytes_per_token) <= 24
