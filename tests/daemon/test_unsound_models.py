"""Damaged weights, and models that llama.cpp limits, in the real daemon."""

import numpy as np
import openai
import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine.text.tokenizer import Tokenizer
from tests.support.daemon import BY_LOOKUP, BY_MODEL, Daemon, sdcpd
from tests.support.tiny_gguf import write_gguf

DAMAGED = "weights are probably damaged"


def with_nan_for(character, path, **options):
    """Writes a model that is sound until it reads this character."""
    options |= {"num_layers": 2, "alphabet": "abcd", "kind": Type.F32}
    token = Tokenizer(write_gguf(path, **options)).encode(character, False)[-1]

    def damage(name, values):
        if name == "token_embd.weight":
            values[token] = np.nan

    return write_gguf(path.with_stem(f"damaged-{path.stem}"), damage=damage, **options)


def test_a_model_of_nan_is_refused_at_the_start(tmp_path):
    model = write_gguf(
        tmp_path / "model.gguf", kind=Type.F32, damage=lambda name, values: values.fill(np.nan)
    )
    done = sdcpd("serve", "--model", model, "--port", 0, status=1, state_dir=tmp_path)
    assert DAMAGED in done.stderr and "Restarting" not in done.stderr


def test_nan_ends_only_the_request_that_meets_it_and_a_drafters_none(tmp_path):
    target = with_nan_for("#", tmp_path / "target.gguf")
    drafter = with_nan_for("%", tmp_path / "drafter.gguf", seed=1)
    # llama.cpp's own attention reads every cell, so a NaN that stayed would spoil later answers.
    with Daemon(tmp_path, target, drafter, kernels="off", threads=1) as daemon:
        expected = daemon.say("100%", max_tokens=20, extra={"speculative": False})
        assert daemon.say("100%", max_tokens=20, extra=BY_MODEL) == expected
        with pytest.raises(openai.InternalServerError, match=DAMAGED):
            daemon.say("Number #1", max_tokens=20, temperature=1)
        assert daemon.say("100%", max_tokens=20) == expected
        assert daemon.chat("Hello", max_tokens=20, extra=BY_MODEL).timings["draft_n"] > 0
        assert [each["restarts"] for each in daemon.instances("verifier")] == [0]
    assert "drafter" in next(line for line in daemon.log.open() if DAMAGED in line)


def test_a_model_whose_kv_cannot_be_copied_is_served_with_drafts_and_says_what_it_lacks(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", "qwen4exp", num_layers=4, kind=Type.F32, pre="")
    with Daemon(tmp_path, model, threads=1) as daemon:
        prompt = "Say this again and again. " * 4
        first = daemon.chat(prompt, max_tokens=10, extra={"speculative": False})
        text = first.choices[0].message.content
        prediction = {"type": "content", "content": text}
        again = daemon.chat(prompt, max_tokens=10, extra=BY_LOOKUP, prediction=prediction)
        assert again.choices[0].message.content == text
        assert again.timings["cache_n"] > 0 and again.timings["draft_n"] > 0
        (report,) = daemon.status()["models"]
        for words in ("sessions share no prefix", "missing pre-tokenizer"):
            assert words in " ".join(report["caveats"]) and words in daemon.log.read_text()
        assert not daemon.instances("verifier")[0]["identical_output"]
