from pathlib import Path

import numpy as np
import pytest

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.models.mtp import COMMON_TOKENS
from sdcpd.protocol.messages import BAN
from tests.support.daemon import sdcpd
from tests.support.plain_llama import mean_divergence, plain_logits
from tests.support.real_engine import (
    all_logits,
    in_new_process,
    logits_under_every_schedule,
    whole_and_shortlisted_logits,
)
from tests.support.texts import STORY

pytestmark = pytest.mark.skipif(not supported_variants(), reason="our kernels need AVX2")


@pytest.fixture(scope="module")
def tokens(model_135m):
    return Tokenizer(model_135m).encode(STORY, False)


@pytest.fixture(scope="module")
def files(model_135m, original_135m, pytestconfig):
    # Kept between runs, since these tests are of the kernels and not of the conversion.
    store = pytestconfig.cache.mkdir("models")
    return {"Q8_0": model_135m} | {
        kind: Path(sdcpd("pull", f"{original_135m}:{kind}", models_dir=store).stdout.strip())
        for kind in ("Q4_0", "Q4_K_M")
    }


# Only attention depends on the length, and it is the same for every type of weights.
@pytest.mark.parametrize(("kind", "length"), [("Q4_0", 40), ("Q4_K_M", None)])
def test_a_positions_logits_are_the_same_bits_under_every_schedule(files, tokens, kind, length):
    by_schedule = in_new_process(logits_under_every_schedule, files[kind], tokens[:length])
    first, *others = by_schedule.items()
    for schedule, logits in others:
        assert np.array_equal(logits, first[1]), schedule


def test_our_kernels_are_as_accurate_as_llama_cpps(files, original_135m, tokens):
    reference = plain_logits(original_135m, tokens)
    for kind, path in files.items():
        ours, theirs = (
            mean_divergence(reference, in_new_process(all_logits, path, setting, tokens))
            for setting in ("auto", "off")
        )
        print(kind, ours, theirs)
        # Rounding alone moves a figure from so few positions by about a thousandth of a nat.
        assert ours < 1.05 * theirs + 0.001, kind


@pytest.mark.parametrize("third", [[5, 6], list(range(40_000, 40_010))], ids=["common", "rare"])
def test_a_drafter_weighs_common_tokens_and_those_of_its_own_text(model_135m, third):
    texts = [[*range(10, 20), 33_001, 49_151], [*range(30, 40), 33_002, 41_234], third]
    whole, drafted = in_new_process(whole_and_shortlisted_logits, model_135m, texts)
    expected = whole.copy()
    for row, text in zip(expected, texts, strict=True):
        # A text that is mostly of rare tokens gets them all.
        if text[0] < COMMON_TOKENS:
            row[np.setdiff1d(np.arange(COMMON_TOKENS, len(row)), text)] = BAN
    assert np.array_equal(drafted, expected)
