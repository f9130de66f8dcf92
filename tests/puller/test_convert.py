"""A converted model must tokenise and answer as its original does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from sdcpd.config.model_defaults import defaults_of
from sdcpd.config.settings import ModelSettings
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.errors import UserError
from sdcpd.models.drafters import kind_of
from sdcpd.models.spec import Folder
from sdcpd.models.store import ModelStore
from sdcpd.protocol.messages import Sampling
from sdcpd.puller.pull import pull
from tests.support.hub_files import original_files
from tests.support.plain_llama import mean_divergence, plain_logits
from tests.support.real_engine import all_logits, in_new_process
from tests.support.texts import AWKWARD, STORY
from tests.support.tiny_checkpoint import tokenizer_definition, write_checkpoint

LLAMA_3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]}


@pytest.fixture
def convert(tmp_path):
    return lambda folder, kind="F16": pull(ModelStore(tmp_path / "store"), Folder(folder, kind))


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
        {"model_type": "mistral", "sliding_window": None},
    ],
    ids=["sentencepiece", "llama 3", "linear", "mistral"],
)
def test_other_llama_checkpoints_do_too(tmp_path, convert, options):
    folder = write_checkpoint(tmp_path / "tiny", **options)
    converted = convert(folder)
    tokens = assert_tokenises_alike(folder, converted).encode(STORY, False)[:200]
    logits = in_new_process(all_logits, Path(converted.path), "off", tokens)
    np.testing.assert_allclose(logits, plain_logits(folder, tokens), atol=0.03)


def test_the_makers_sampling_becomes_the_models_default(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "tiny")
    advice = {"temperature": 0.6, "top_k": 20, "top_p": None, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    defaults = defaults_of(ModelSettings(model="m"), Path(convert(folder).path)).usual
    assert defaults.sampling == Sampling(temperature_milli=600, top_k=20)
    assert defaults.logit_options == {"repeat_penalty": 1.05}


def test_smollm3_answers_as_the_original_and_leaves_rope_out_of_the_right_layer(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "tiny", **SMOLLM3)
    tokens = list(range(10, 110))
    logits = in_new_process(all_logits, Path(convert(folder).path), "off", tokens)
    np.testing.assert_allclose(logits, plain_logits(folder, tokens), atol=0.05)
    rewrite(folder / "config.json", no_rope_layers=[1] * 5)
    assert np.abs(logits - plain_logits(folder, tokens)).max() > 0.5


def test_smollm3s_own_settings_and_tokenizer_convert_faithfully(tmp_path, convert):
    original = original_files("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    config = json.loads((original / "config.json").read_text())
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4}
    padding = config["vocab_size"] - len(tokenizer_definition()["model"]["vocab"])
    folder = write_checkpoint(tmp_path / "narrow", padding=padding, **config | narrow)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(original / name, folder / name)
    tokenizer = assert_tokenises_alike(folder, convert(folder))
    assert not tokenizer.adds_bos and tokenizer.spelling(tokenizer.eos) == "<|im_end|>"
    assert tokenizer.chat_template == (original / "chat_template.jinja").read_text("utf-8")
    assert "<|im_start|>" in tokenizer.markers and "<think>" not in tokenizer.markers


def test_mistrals_context_ends_with_its_sliding_window(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "tiny", model_type="mistral", sliding_window=512)
    assert convert(folder).trained_context == 512


def test_a_role_marker_is_a_control_token_even_if_it_is_not_flagged(tmp_path, convert):
    spellings = ["<\uff5cUser\uff5c>", "<|tool|>", "<unused7>", "<think>"]
    folder = write_checkpoint(tmp_path / "tiny", padding=len(spellings))
    definition = tokenizer_definition()
    added = definition["added_tokens"] + [
        {"id": token, "content": spelling, "special": False}
        for token, spelling in enumerate(spellings, len(definition["model"]["vocab"]))
    ]
    rewrite(folder / "tokenizer.json", added_tokens=added)
    markers = Tokenizer(Path(convert(folder).path)).markers
    assert [spelling in markers for spelling in spellings] == [True, True, True, False]


def test_a_tokenizer_that_composes_accents_is_accepted(tmp_path, convert):
    folder = write_checkpoint(tmp_path / "tiny")
    rewrite(folder / "tokenizer.json", normalizer={"type": "NFC"})
    assert_tokenises_alike(folder, convert(folder))


def test_a_sibling_may_differ_in_padding_but_not_in_vocabulary(tmp_path, convert):
    target, padded, other = (
        convert(write_checkpoint(tmp_path / str(index), **options))
        for index, options in enumerate([{}, {"padding": 9}, {"sentencepiece": True}])
    )
    assert kind_of(padded.tokenizer_digest, target) == "sibling"
    assert kind_of(other.tokenizer_digest, target) == "general"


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
        (lambda f: rewrite(f / "config.json", num_attention_heads=0), "misstate"),
        (lambda f: rewrite(f / "config.json", num_hidden_layers=10**9), "1000000000 layers"),
        (lambda f: rewrite(f / "config.json", num_hidden_layers=1), "layers.1.* not part of"),
        (lambda f: rewrite(f / "config.json", **SMOLLM3 | {"no_rope_layers": [1] * 5}), "fourth"),
        (lambda f: rewrite(f / "config.json", **SMOLLM3, rope_scaling=LLAMA_3_SCALING), "llama3"),
        (lambda f: (f / "chat_template.jinja").write_bytes(b"caf\xe9"), "jinja .* not UTF-8"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(tmp_path, convert, spoil, message):
    spoil(folder := write_checkpoint(tmp_path / "tiny"))
    with pytest.raises(UserError, match=message):
        convert(folder)
    assert not list((tmp_path / "store").rglob("*.gguf"))
