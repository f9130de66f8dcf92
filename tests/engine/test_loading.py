"""What loading finds out about a model: damaged weights, and what it has to do without."""

from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine.library import degradations, llama
from sdcpd.engine.llama import LlamaModel
from sdcpd.errors import UserError
from sdcpd.models.identity import identify
from sdcpd.planning.placement import ModelPlacement
from sdcpd.worker.loaded_model import load_model
from tests.support.real_engine import attach, feed, in_new_process
from tests.support.tiny_gguf import write_gguf

TOKENS = list(range(10, 110))


def load(path, sessions=2):
    placement = ModelPlacement(identify(path, "model", path.parent), 0, "f16")
    return load_model(placement, attach("off"), 256, sessions, 1)


def filling(tensor, value, rows=slice(None)):
    def damage(name, values):
        if name == tensor:
            values[rows] = value

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        filling("blk.1.ffn_norm.weight", np.nan),
        filling("output.weight", np.inf, rows=30),
        filling("output_norm.weight", 0),
    ],
    ids=["NaN", "infinite", "zero"],
)
def test_damaged_weights_are_refused(tmp_path, damage):
    path = write_gguf(tmp_path / "model.gguf", num_layers=2, kind=Type.F32, damage=damage)
    with pytest.raises(UserError, match=r"cannot be used.*weights are probably damaged"):
        load(path)


def test_a_first_token_that_is_embedded_as_zeros_is_no_damage(tmp_path):
    damage = filling("token_embd.weight", 0, rows=0)
    loaded = load(write_gguf(tmp_path / "model.gguf", num_layers=2, damage=damage))
    assert not feed(loaded.model, [0], 1).any() and loaded.caveats == []


def test_a_windowed_model_has_a_sequence_for_each_of_the_most_sessions(tmp_path):
    assert load(write_gguf(tmp_path / "model.gguf", "gemma2"), 64).model.num_sequences >= 64


@pytest.mark.parametrize("family", ["lfm2", "lfm2 windowed"])
def test_the_plan_counts_every_recurrent_state_that_llama_cpp_sets_aside(tmp_path, family):
    path = write_gguf(tmp_path / "model.gguf", family)
    placement = ModelPlacement(identify(path, "model", tmp_path), 0, "f16")
    assert placement.num_states(3) == llama.llama_n_seq_max(load(path, 3).llama._context)


def sparse_and_dense(path):
    sparse = feed(load(path).model, TOKENS, 100)
    before = degradations()
    with mock.patch("sdcpd.engine.llama.ONE_SEQUENCE", ()):
        dense = feed(LlamaModel(path, attach("off"), 256, 2, 1), TOKENS, 100)
    return np.abs(sparse - dense).max(axis=1), before, degradations()


def test_sparse_attention_stays_sparse_and_a_fall_back_would_be_reported(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "minimax-m3", num_layers=2, kind=Type.F32)
    differences, before, (after,) = in_new_process(sparse_and_dense, path)
    # The two agree only while the text fits in the blocks that sparse attention reads.
    assert np.median(differences[:24]) < 0.05 < np.median(differences[40:])
    assert before == [] and "DENSE attention" in after
