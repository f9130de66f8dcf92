"""A converted model must tokenise and answer as its original does."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from sdcpd.engine.tokenizer import Tokenizer
from sdcpd.errors import UserError
from sdcpd.models.identity import check_can_draft
from sdcpd.models.spec import Folder
from sdcpd.models.store import ModelStore
from tests.support.plain_llama import mean_divergence, plain_logits
from tests.support.real_engine import all_logits, in_new_process
from tests.support.texts import AWKWARD, STORY
from tests.support.tiny_checkpoint import write_checkpoint

LLAMA_3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def convert(tmp_path):
    return lambda folder, kind="F16": ModelStore(tmp_path / "store").identify(Folder(folder, kind))


def assert_tokenises_alike(folder, converted):
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    tokenizer = Tokenizer(Path(converted.path))
    for text in (STORY, *AWKWARD):
        expected = original.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text, False) == list(expected), text
    return tokenizer


def test_smollm2_tokenises_and_answers_as_the_original(original_135m, convert):
    converted = convert(original_135m)
    tokens = assert_tokenises_alike(original_135m, converted).encode(STORY, False)
    expected = plain_logits(original_135m, tokens)
    logits = in_new_process(all_logits, Path(converted.path), "off", tokens)
    assert mean_divergence(expected, logits) < 1e-4
    assert (logits.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.98


@pytest.mark.parametrize(
    "options",
    [
        {"sentencepiece": True},
        {"rope_scaling": LLAMA_3_SCALING, "padding": 5},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ],
    ids=["sentencepiece", "llama 3", "linear"],
)
def test_other_llama_checkpoints_do_too(tmp_path, convert, options):
    folder = write_checkpoint(tmp_path / "tiny", **options)
    converted = convert(folder)
    tokens = assert_tokenises_alike(folder, converted).encode(STORY, False)[:200]
    logits = in_new_process(all_logits, Path(converted.path), "off", tokens)
    np.testing.assert_allclose(logits, plain_logits(folder, tokens), atol=0.03)


def test_a_drafter_may_differ_in_padding_but_not_in_vocabulary(tmp_path, convert):
    target, padded, other = (
        convert(write_checkpoint(tmp_path / str(index), **options))
        for index, options in enumerate([{}, {"padding": 9}, {"sentencepiece": True}])
    )
    check_can_draft(padded, target)
    with pytest.raises(UserError, match="vocabularies differ"):
        check_can_draft(other, target)


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: halve(f / "model-00002-of-00002.safetensors"), "truncated"),
        (lambda f: (f / "model-00002-of-00002.safetensors").unlink(), "fetch every"),
        (lambda f: halve(f / "tokenizer.json"), "tokenizer.json cannot be read"),
        (lambda f: rewrite(f / "tokenizer.json", normalizer={"type": "NFKC"}), "faithfully"),
        (lambda f: rewrite(f / "config.json", rope_scaling={"type": "yarn"}), "yarn"),
        (lambda f: rewrite(f / "config.json", num_attention_heads=None), "misstate"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(tmp_path, convert, spoil, message):
    spoil(folder := write_checkpoint(tmp_path / "tiny"))
    with pytest.raises(UserError, match=message):
        convert(folder)
    assert not list((tmp_path / "store").rglob("*.gguf"))
