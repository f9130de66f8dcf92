"""Our kernels' operations for projectors, against ggml's own and against exact arithmetic."""

import contextlib

import numpy as np
import pytest
from gguf import dequantize, quantize

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.native import Type, plain_attention
from tests.support.image_operations import attend, want_all
from tests.support.kernel_graph import KernelGraph, Weights

pytestmark = pytest.mark.parametrize("variant", supported_variants())


@pytest.fixture
def graph():
    with contextlib.closing(KernelGraph(for_images=True)) as graph:
        yield graph


def result_of(graph, op, variant):
    graph.want("out", op)
    return np.frombuffer(graph.run_here(variant, 2)["out"], np.float32)


def product(graph, variant, kind, weights, rows):
    """Our product, and the exact one."""
    stored = quantize(weights.astype(np.float32), kind).view(np.uint8)
    rows = rows.astype(np.float32)
    op = graph.op("mul_mat", Weights(kind, stored, rows.shape[1]), rows)
    exact = rows.astype(np.float64) @ dequantize(stored, kind).T
    return result_of(graph, op, variant).reshape(exact.shape), exact


def test_they_agree_with_ggml_on_any_number_of_threads(graph, variant):
    errors = want_all(graph)
    ours, theirs = graph.run_here(variant, 1), graph.run_on_ggml()
    for label, error in errors.items():
        kind = np.float16 if label == "to float16" else np.float32
        actual, expected = (np.frombuffer(each[label], kind) for each in (ours, theirs))
        assert np.abs(actual - expected).max() <= error * np.abs(expected).max(), label
    assert graph.run_here(variant, 2) == graph.run_here(variant, 5) == ours


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_words_lose_less_than_rows_in_float16_would(graph, variant, kind):
    random = np.random.default_rng(0)
    rows = random.standard_normal((40, 4304)) * 10.0 ** random.integers(-9, 9, (40, 1))
    ours, exact = product(graph, variant, kind, random.standard_normal((64, 4304)) / 50, rows)
    errors = np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert errors.max() < 2e-4


def test_the_largest_sums_of_words_do_not_overflow(graph, variant):
    """A sum is largest where a row points along the weights, however many share its length."""
    shapes = np.tri(128)[[0, 1, 2, 3, 4, 63, 127]]
    both = np.vstack([shapes, -shapes, np.zeros(128)])
    ours, exact = product(graph, variant, Type.F16, both, both)
    np.testing.assert_allclose(ours, exact, 4e-4)


def test_a_nan_in_a_row_reaches_that_rows_outputs_alone(graph, variant):
    rows = np.ones((3, 200))
    rows[1, 150] = np.nan
    ours, _ = product(graph, variant, Type.F16, np.ones((5, 200)), rows)
    assert np.isnan(ours).tolist() == [[False] * 5, [True] * 5, [False] * 5]


def test_attention_is_exact_while_scores_keep_rising_and_shows_a_nan(graph, variant):
    random = np.random.default_rng(0)
    queries = np.abs(random.standard_normal((5, 1, 16), np.float32))
    queries[3, 0, 0] = np.nan
    keys, values = random.standard_normal((2, 2000, 1, 16)).astype(np.float16)
    keys += np.linspace(-40, 40, 2000, dtype=np.float16)[:, None, None]
    ours = result_of(graph, attend(graph, queries, keys, values), variant)
    expected = plain_attention(queries, keys, values, np.ones((5, 2000), bool))
    np.testing.assert_allclose(ours, expected.ravel(), atol=1e-4, equal_nan=True)
