from ctypes import c_char_p, c_void_p
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from gguf import dequantize

from sdcpd.config.tuning import UNTUNED, Tuning
from sdcpd.engine import library
from sdcpd.engine.kernels import binary, choice, native
from sdcpd.engine.kernels.native import FLOAT_TYPES, WEIGHT_TYPES, Kernels, Type
from sdcpd.engine.kernels.stopwatch import Stopwatch
from tests.support.real_engine import in_new_process


@pytest.fixture(params=binary.VARIANTS)
def kernels(request):
    if request.param not in binary.supported_variants():
        pytest.skip(f"this processor has no {request.param}")
    return Kernels(request.param)


def assert_close(actual, expected, tolerance=1e-5):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_matmul_matches_plain_arithmetic_whatever_the_shape(kernels, kind):
    random = np.random.default_rng(0)
    for num_outputs, num_inputs in ((1, 256), (17, 512), (100, 2048)):
        weights = native.random_weights(kind, num_outputs, num_inputs, random)
        rows = random.standard_normal((70, num_inputs), np.float32)
        rows[1], rows[2, :32] = 0, 1e4
        whole = kernels.matmul(kind, weights, rows, 2)
        assert_close(whole[3:], native.plain_matmul(kind, weights, rows[3:]))
        assert_close(whole[:3], native.plain_matmul(kind, weights, rows[:3]))
        assert_close(whole[3:], rows[3:] @ dequantize(weights, kind).T, tolerance=0.02)
        assert np.array_equal(kernels.matmul(kind, weights, rows, 16), whole)
        for count in range(1, 35):
            part = kernels.matmul(kind, weights, rows[5 : 5 + count], 1 + count % 3)
            assert np.array_equal(part, whole[5 : 5 + count])


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_no_tuning_changes_a_bit(kernels, kind):
    random = np.random.default_rng(0)
    weights = native.random_weights(kind, 70, 768, random)
    rows = random.standard_normal((23, 768), np.float32)
    expected = kernels.matmul(kind, weights, rows, 1)
    for tuning in (Tuning(1, 0, 5, 0), Tuning(4, 65_536, 4), Tuning(8, 640, 5), UNTUNED):
        kernels.tune(tuning, fixed_threads=True)
        for count in range(1, len(rows) + 1):
            assert np.array_equal(kernels.matmul(kind, weights, rows[:count], 1), expected[:count])


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.MXFP4, Type.BF16], ids=lambda kind: kind.name)
def test_each_row_goes_through_its_expert_as_through_a_matrix_of_its_own(kernels, kind):
    random = np.random.default_rng(0)
    weights = np.stack([native.random_weights(kind, 40, 256, random) for _ in range(5)])
    rows = random.standard_normal((200, 256), np.float32)
    # One expert has more rows than a tile, and one has none.
    experts = random.choice(5, len(rows), p=[0.7, 0.1, 0, 0.19, 0.01]).astype(np.int32)
    alone = np.stack([kernels.matmul(kind, matrix, rows, 1) for matrix in weights])
    for count, threads in ((1, 2), (7, 16), (200, 3)):
        mixed = kernels.matmul(kind, weights, rows[:count], threads, experts)
        assert np.array_equal(mixed, alone[experts[:count], range(count)])


def test_a_row_without_an_expert_gives_zeros(kernels):
    random = np.random.default_rng(0)
    weights = np.stack([native.random_weights(Type.Q8_0, 40, 256, random) for _ in range(2)])
    rows = random.standard_normal((6, 256), np.float32)
    experts = np.array([0, -1, 1, -1, -1, 0], np.int32)
    expected = kernels.matmul(Type.Q8_0, weights, rows, 1, experts.clip(0))
    expected[experts < 0] = 0
    assert np.array_equal(kernels.matmul(Type.Q8_0, weights, rows, 2, experts), expected)


@pytest.mark.parametrize(
    "kind", [kind for kind in WEIGHT_TYPES if kind not in FLOAT_TYPES], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x80, 0x7F, 0x77])
def test_extreme_weights_and_activations_do_not_overflow(kernels, kind, byte):
    weights = np.full_like(native.random_weights(kind, 8, 256, np.random.default_rng(0)), byte)
    blocks = weights.reshape(-1, native.GGML_QUANT_SIZES[kind][1])
    for offset in WEIGHT_TYPES[kind]:
        blocks[:, offset : offset + 2] = np.array([0.01], np.float16).view(np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 120
    rows = np.array([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64], np.float32)
    assert_close(kernels.matmul(kind, weights, rows, 1), native.plain_matmul(kind, weights, rows))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "soft_cap", "has_sinks"),
    [
        (4, 4, 64, 0, False),
        (9, 3, 64, 0, True),
        (2, 2, 96, 0, False),
        (8, 1, 128, 0, False),
        (8, 4, 192, 3, True),
        (2, 1, 256, 50, False),
        (8, 1, 512, 0, False),
    ],
)
def test_attention_matches_plain_arithmetic_whatever_the_order_of_cells(
    kernels, heads, kv_heads, size, soft_cap, has_sinks
):
    def attend(*arguments):
        return kernels.attend(*arguments, soft_cap, sinks)

    sinks = np.linspace(-20, 12, heads, dtype=np.float32) if has_sinks else None
    random = np.random.default_rng(0)
    queries = 2 * random.standard_normal((21, heads, size), np.float32)
    keys, values = random.standard_normal((2, 301, kv_heads, size)).astype(np.float16)
    # Two sequences, the second with a sliding window.
    visible = np.zeros((21, 301), bool)
    visible[:18, :200] = np.tri(18, 200, 182)
    visible[18:, 200:] = np.tri(3, 101, 98) - np.tri(3, 101, 40)
    whole = attend(queries, keys, values, visible, 2)
    assert_close(
        whole, native.plain_attention(queries, keys, values, visible, soft_cap, sinks), 1e-4
    )

    for threads in (1, 6, 16):
        assert np.array_equal(attend(queries, keys, values, visible, threads), whole)
    order = random.permutation(301)
    shuffled = attend(queries, keys[order], values[order], visible[:, order], 3)
    assert np.array_equal(shuffled, whole)
    for rows in (
        slice(0, 1),
        slice(17, 19),
        slice(19, 20),
        *(slice(2, end) for end in range(4, 9)),
    ):
        alone = attend(queries[rows], keys, values, visible[rows], 1)
        assert np.array_equal(alone, whole[rows])


@pytest.mark.parametrize("largest", [65_504, -65_504, 1, 1e-3])
def test_attention_over_many_like_values_is_accurate_in_any_order(kernels, largest):
    random = np.random.default_rng(0)
    queries = 0.1 * random.standard_normal((1, 4, 64), np.float32)
    keys = random.standard_normal((32_768, 1, 64)).astype(np.float16)
    values = (largest * random.uniform(0.9, 1, keys.shape)).astype(np.float16)
    visible = np.ones((1, len(keys)), bool)
    forwards = kernels.attend(queries, keys, values, visible, 1)
    assert_close(forwards, native.plain_attention(queries, keys, values, visible), 1e-4)
    backwards = keys[::-1].copy(), values[::-1].copy()
    assert np.array_equal(forwards, kernels.attend(queries, *backwards, visible, 1))


def test_a_worker_on_a_gpu_leaves_the_kernels_to_llama_cpp():
    assert "uses a GPU" in str(choice.attach_kernels("auto", uses_gpu=True))


def test_the_variants_offered_are_those_that_linux_says_the_processor_has():
    if not Path("/proc/cpuinfo").exists():
        pytest.skip("only Linux has /proc/cpuinfo")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    flag_of = {"avx512": "avx512bw", "neon": "asimddp"}
    expected = [name for name in binary.VARIANTS if flag_of.get(name, name) in flags]
    assert binary.supported_variants() == expected


@pytest.mark.parametrize("operation", ["matmul", "attend"])
def test_the_self_check_passes_until_an_operation_is_slightly_wrong(kernels, operation):
    assert kernels.passes_self_check()
    right = getattr(kernels, operation)
    setattr(kernels, operation, lambda *arguments: 1.001 * right(*arguments))
    assert not kernels.passes_self_check()


def attach_with_a_faulty_variant(faulty):
    right = Kernels.matmul
    Kernels.matmul = lambda self, *arguments: (wrong_matmul if self.variant == faulty else right)(
        self, *arguments
    )
    paths = [choice.attach_kernels(setting) for setting in (faulty, "auto")]
    return [(str(path), path.digest) for path in paths]


@pytest.mark.skipif(len(binary.supported_variants()) < 2, reason="this processor runs one variant")
def test_a_failed_self_check_goes_on_to_the_next_variant_unless_one_was_named():
    best, second, *_ = binary.supported_variants()
    named, automatic = in_new_process(attach_with_a_faulty_variant, best)
    assert named == ("llama.cpp (ours failed their self-check)", b"")
    digest = sha256(Path(Kernels(second).path).read_bytes()).digest()
    assert automatic == (f"sdcpd {second}", digest)


def wrong_matmul(self, kind, weights, rows, threads):
    return 1.01 * native.plain_matmul(kind, weights, rows)


@pytest.mark.skipif(not binary.supported_variants(), reason="our kernels need AVX2")
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (choice, "supported_variants", list, "need x86-64 Linux with AVX2"),
        (choice, "supported_variants", lambda: ["unbuilt"], "has no unbuilt kernels"),
        (library, "VERSION", "9.9", "need llama-cpp-python"),
        (Kernels, "matmul", wrong_matmul, "failed their self-check"),
        (Kernels, "bind", lambda self, handle: False, "binary interface"),
    ],
)
def test_anything_amiss_falls_back_and_says_why(monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    path = choice.attach_kernels("auto")
    assert path.ours is None and path.digest == b""
    assert str(path).startswith("llama.cpp (") and reason in str(path)


def attach_after_a_rival(variants):
    """This llama.cpp has no BLAS, so a variant of ours stands in as the accelerator before us."""
    count_devices = library.llama._lib.ggml_backend_dev_count
    registry_named = library.ggml_function("backend_reg_by_name", c_void_p, c_char_p)
    choice.attach_kernels(variants[0])
    before, rival = count_devices(), registry_named(b"sdcpd")
    choice.RIVAL_BACKEND = b"sdcpd"
    choice.attach_kernels(variants[1])
    return count_devices() == before and registry_named(b"sdcpd") not in (None, rival)


@pytest.mark.skipif(len(binary.supported_variants()) < 2, reason="this processor runs one variant")
def test_blas_is_not_left_to_take_large_passes_from_our_kernels():
    assert in_new_process(attach_after_a_rival, binary.supported_variants())


@pytest.mark.parametrize("soft_cap", [0, 50])
def test_a_key_of_nan_shows_in_just_the_rows_that_see_it(kernels, soft_cap):
    random = np.random.default_rng(0)
    queries = random.standard_normal((4, 2, 64), np.float32)
    keys, values = random.standard_normal((2, 40, 1, 64)).astype(np.float16)
    visible = np.tri(4, 40, 36, bool)
    sound = kernels.attend(queries, keys, values, visible, 2, soft_cap, None)
    keys[38, 0, 5] = np.nan
    spoiled = kernels.attend(queries, keys, values, visible, 2, soft_cap, None)
    assert np.array_equal(spoiled[:2], sound[:2]) and np.isnan(spoiled[2:]).all()


def time_every_type(variant):
    stopwatch = Stopwatch(variant, 1, 2 << 20)
    return [stopwatch.matmul(UNTUNED, kind, 1 << 16, 32, 64) for kind in WEIGHT_TYPES]


@pytest.mark.parametrize("variant", binary.supported_variants()[:1])
def test_the_stopwatch_has_room_for_the_rows_of_every_type(variant):
    """Rows that stay floats take twice the room. The C library ends a process that overruns it."""
    assert min(in_new_process(time_every_type, variant)) > 0
