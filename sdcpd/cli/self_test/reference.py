"""Holds logits and chosen tokens against the reference: llama.cpp on the CPU, in floats."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sdcpd.cli.self_test.sandbox import NUM_TOKENS, Sandbox
from sdcpd.errors import UserError
from sdcpd.generated.model import NUM_UNUSED_TOKENS
from sdcpd.generated.vocabulary import byte_spellings, words
from sdcpd.planning.probing import ask_probe, has_gpu
from sdcpd.protocol.sampling import Logits

# For a row of logits, as a share of its root mean square, by the type of KV. Sound kernels round
# activations to 8 bits, which moves the worst row of these models by up to 6%. One lost block of
# 32 inputs in one matrix moves it by 25% or more. KV in q4_0 amplifies the rounding, to 17%.
TOLERANCES = {"f16": 0.12, "q8_0": 0.12, "q4_0": 0.35}
# The gap between two logits that rounding may close, in tolerances of their row's deviation. It is
# over four deviations of a sound row's error in that gap. A random token is ten times as far off.
NEAR_TIE = 2
# A GPU's driver may compile its shaders first, and a device in software is slow.
PROBE_LIMIT_S = 240
TEXT_TOKENS = 60


class CheckFailed(UserError):
    """The machine gave a wrong result, or did not do what was to be proved."""


def random_text(length: int, seed: int) -> list[int]:
    tokens: list[int] = (
        np.random.default_rng(seed).integers(NUM_UNUSED_TOKENS, NUM_TOKENS, length).tolist()
    )
    return tokens


def token_ids() -> dict[str, int]:
    """Returns the generated models' tokens by their text."""
    space = byte_spellings()[ord(" ")]
    return {text.replace(space, " "): n for n, text in enumerate(words(NUM_TOKENS).types)}


def reference_logits(path: Path, kv_type: str, texts: Sequence[list[int]]) -> list[Logits]:
    question = "probe.logits:as_the_reference"
    logits: list[Logits] = ask_probe(question, path, kv_type, texts, limit_s=PROBE_LIMIT_S)
    return logits


def check_logits(sandbox: Sandbox, path: Path) -> str:
    """Runs a model as a worker would, in passes of many sizes, and compares every row."""
    texts = [random_text(TEXT_TOKENS, seed) for seed in range(2)]
    config, layout = sandbox.config, sandbox.layout(path)
    if config.gpu_layers == "auto" and has_gpu() and not layout.target.gpu_layers:
        raise CheckFailed("The GPU has no room for even this model. Stop what uses it.")
    question = "worker.trial_passes:as_a_worker"
    kernels, logits = ask_probe(question, config, layout, texts, limit_s=PROBE_LIMIT_S)
    expected = np.concatenate(reference_logits(path, config.kv_type, texts))
    return f"on {kernels}, {compare_logits(logits, expected, TOLERANCES[config.kv_type])}"


def compare_logits(logits: Logits, expected: Logits, allowed: float) -> str:
    """Says how far the worst row is off, or raises CheckFailed if that is too far."""
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if len(wrong := np.flatnonzero(~(errors <= allowed))):  # NaN too
        raise CheckFailed(
            f"{len(wrong)} of {len(errors)} rows differ from the reference by over {allowed:.0%}. "
            f"The first is row {wrong[0]}, and the worst is off by {errors.max():.1%}."
        )
    return f"{len(errors)} rows within {errors.max():.2%} of the reference"


def check_choices(tokens: Sequence[int], expected: Logits, top_k: int, allowed: float) -> None:
    """Raises CheckFailed unless each token is among its row's `top_k`, or nearly tied with one."""
    least = np.sort(expected, axis=1)[:, -top_k]
    shortfalls = (least - expected[range(len(tokens)), tokens]) / expected.std(axis=1)
    if len(wrong := np.flatnonzero(~(shortfalls <= NEAR_TIE * allowed))):
        raise CheckFailed(
            f"The reference would not have chosen {len(wrong)} of {len(tokens)} tokens. The first "
            f"is token {wrong[0]}, which falls short by {shortfalls[wrong[0]]:.2f} deviations."
        )
