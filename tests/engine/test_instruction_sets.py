"""Every variant of the kernels gives the same bits. Those that this processor lacks are emulated.

The other tests hold the native variants against plain arithmetic and against ggml.
"""

import contextlib
import functools
import shutil
import subprocess
from ctypes import c_float, c_int64

import numpy as np
import pytest

from sdcpd.engine.kernels.binary import VARIANTS, supported_variants
from sdcpd.engine.kernels.native import (
    FLOAT_TYPES,
    GGML_QUANT_SIZES,
    WEIGHT_TYPES,
    Type,
    random_weights,
)
from sdcpd.engine.llama import LlamaModel
from tests.engine.test_rowwise import NEOX, ggml
from tests.engine.test_rowwise import cases as rowwise_cases
from tests.support.image_operations import want_all
from tests.support.kernel_builds import SUPPORT, build_runner, extensions_on
from tests.support.kernel_graph import KernelGraph, Weights
from tests.support.real_engine import attach, feed, in_new_process
from tests.support.tiny_gguf import write_gguf

NATIVE = supported_variants()
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# For each variant, qemu's names for a core that has its instructions and for one that lacks them.
ARM_CORES = {"neon": ("cortex-a76", "cortex-a72"), "i8mm": ("max", "cortex-a76")}
LACKS_INSTRUCTIONS = 3  # run_graph.c's exit status

needs_kernels = pytest.mark.skipif(not NATIVE, reason="our kernels do not run here")
needs_two = pytest.mark.skipif(len(NATIVE) < 2, reason="this processor runs at most one variant")


def add_matmuls(graph, random):
    rows = random.standard_normal((71, 512), np.float32)
    rows[1], rows[2, :32], rows[3] = 0, 1e4, 1e-20 * rows[3]
    rows[4] = np.arange(512) % 32 - 15.5  # ties, once every block's scale is 1
    rows[4, ::32] = 127
    extreme_rows = np.array([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64], np.float32)
    for kind in WEIGHT_TYPES:
        weights = graph.tensor(Weights(kind, random_weights(kind, 37, 512, random), 512))
        for count in (1, 2, 3, 4, 5, 6, 7, 8, 71):
            graph.want(f"{kind.name} by {count} rows", graph.op("mul_mat", weights, rows[:count]))
        experts = Weights(kind, random_weights(kind, 5 * 9, 512, random).reshape(5, 9, -1), 512)
        chosen = np.array([random.permutation(5)[:2] for _ in range(7)], np.int32)
        graph.want(f"{kind.name} experts", graph.op("mul_mat_id", experts, rows[:7, None], chosen))
        if kind not in FLOAT_TYPES:
            extreme = Weights(kind, extreme_weights(kind, random), 256)
            graph.want(f"{kind.name} at its limits", graph.op("mul_mat", extreme, extreme_rows))


def extreme_weights(kind, random):
    """Each output has one byte throughout, but for ordinary scales."""
    ordinary = random_weights(kind, 5, 256, random).reshape(5, -1, GGML_QUANT_SIZES[kind][1])
    blocks = np.empty_like(ordinary)
    blocks.T[:] = [0x00, 0xFF, 0x80, 0x7F, 0x77]
    scales = [0] if kind == Type.MXFP4 else [at + i for at in WEIGHT_TYPES[kind] for i in (0, 1)]
    blocks[..., scales] = ordinary[..., scales]
    return blocks.reshape(5, -1)


def add_attention(graph, random):
    # Two sequences, the second with a sliding window.
    visible = np.zeros((21, 101), bool)
    visible[:18, :60] = np.tri(18, 60, 42)
    visible[18:, 60:] = np.tri(3, 41, 38) - np.tri(3, 41, 10)
    mask = np.where(visible, 0, -np.inf).astype(np.float16)
    for heads, kv_heads, size, soft_cap, has_sinks in (
        (2, 2, 32, 0, False),
        (9, 3, 64, 0, True),
        (2, 2, 96, 0, False),
        (4, 1, 128, 0, False),
        (4, 2, 192, 3, True),
        (2, 1, 256, 50, False),
        (2, 1, 512, 0, False),
    ):
        queries = 2 * random.standard_normal((21, heads, size), np.float32)
        cache = random.standard_normal((2, 101, kv_heads, size)).astype(np.float16)
        for rows in (slice(0, 21), slice(5, 6), slice(7, 9)):
            inputs = [graph.op("permute", a, 0, 2, 1, 3) for a in (queries[rows], *cache)]
            settings = map(c_float, (size**-0.5, 0, soft_cap))
            op = graph.op("flash_attn_ext", *inputs, mask[rows], *settings)
            if has_sinks:
                sinks = np.linspace(-20, 12, heads, dtype=np.float32)
                ggml("flash_attn_ext_add_sinks", op, graph.tensor(sinks), result=None)
            graph.want(f"attention of size {size}, {rows}", op)


def add_rowwise(graph, random):
    for index, (name, arguments, is_ours) in enumerate(rowwise_cases(9)):
        if is_ours:
            graph.want(f"{name}, case {index}", graph.op(name, *arguments))


def add_delta_rules(graph, random):
    for size, tokens, snapshots in ((16, 1, 1), (48, 5, 3), (128, 3, 1)):
        queries, keys = random.standard_normal((2, 2, tokens, 2, size), np.float32) / size**0.5
        values = random.standard_normal((2, tokens, 4, size), np.float32)
        decays, rates = random.random((2, 2, tokens, 4, 1), np.float32)
        decays[0, 0, 0], decays[0, 0, 1] = 95, 1000  # to a subnormal float, and to zero
        states = random.standard_normal((2, 4, size, size), np.float32)
        inputs = queries, keys, values, -decays, rates, states, c_int64(snapshots)
        graph.want(f"delta rule of size {size}", graph.op("gated_delta_net", *inputs))


@pytest.fixture(scope="module", params=["text", "images"])
def graph(request):
    with contextlib.closing(KernelGraph(for_images=request.param == "images")) as graph:
        if request.param == "images":
            want_all(graph)
        else:
            for add in (add_matmuls, add_attention, add_rowwise, add_delta_rules):
                add(graph, np.random.default_rng(0))
        yield graph


@pytest.fixture(scope="module")
def expected(graph):
    results = graph.run_here(NATIVE[-1], threads=1)
    for label, result in results.items():
        is_half = "set_rows" in label or "float16" in label
        numbers = np.frombuffer(result, np.float16 if is_half else np.float32)
        assert np.isfinite(numbers).all() and numbers.any(), label
    return results


def differences(results, expected):
    return [label for label in expected if results[label] != expected[label]]


@needs_two
def test_the_variants_that_this_processor_runs_give_the_same_bits(graph, expected):
    for variant in NATIVE[:-1]:
        assert differences(graph.run_here(variant, threads=2), expected) == [], variant


@functools.cache
def arm_runner(arm_variant, parent):
    if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    extension = extensions_on("linux", "aarch64")[arm_variant]
    (folder := parent / arm_variant).mkdir()
    return build_runner(folder, ARM_COMPILER, extension, "-static")


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("arm_variant", ARM_CORES)
def test_arm_gives_the_same_bits_and_knows_a_core_that_is_too_old(
    graph, expected, arm_variant, tmp_path_factory
):
    runner = arm_runner(arm_variant, tmp_path_factory.getbasetemp())
    able, too_old = ([ARM_EMULATOR, "-cpu", core, runner] for core in ARM_CORES[arm_variant])
    assert differences(graph.run_by(able, threads=2), expected) == []
    assert subprocess.run(too_old, input=b"").returncode == LACKS_INSTRUCTIONS


@pytest.fixture(scope="module")
def vnni_runner(tmp_path_factory):
    avx2, folder = extensions_on("linux", "x86_64")["avx2"], tmp_path_factory.mktemp("vnni")
    # Less optimisation shortens the build, and must not change a bit either.
    return build_runner(folder, "cc", avx2, "-O1", first_header=SUPPORT / "emulated_vnni.h")


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in NATIVE, reason="the emulation needs AVX2")
def test_vnni_gives_the_same_bits(graph, expected, vnni_runner):
    assert differences(graph.run_by([vnni_runner], threads=1), expected) == []


def logits_of_each(paths, variant):
    tokens = np.random.default_rng(0).integers(10, 200, 40).tolist()
    kernels = attach(variant)
    return [feed(LlamaModel(path, kernels, 256, 1, 1), tokens, 33) for path in paths]


@pytest.mark.slow
@needs_two
def test_whole_models_have_the_same_logits_on_every_variant(tmp_path):
    families = ("llama", "gemma4", "gpt-oss", "qwen35moe")
    paths = [write_gguf(tmp_path / f"{family}.gguf", family) for family in families]
    first, *others = (in_new_process(logits_of_each, paths, variant) for variant in NATIVE)
    for logits in others:
        assert list(map(np.array_equal, logits, first)) == [True] * len(families)


@needs_kernels
@pytest.mark.parametrize("base", [10_000, 1e6, 5e7])
def test_our_own_sines_and_powers_are_right_to_a_floats_last_bit(base):
    positions = np.array([0, 1, 2, 3, 5, 355, 4097, 131_071, 10_000_000], np.int32)
    pairs = np.zeros((len(positions), 1, 128), np.float32)
    pairs[..., :64] = 1
    with contextlib.closing(KernelGraph()) as graph:
        settings = 128, NEOX, 4096, *map(c_float, (base, 1, 0, 1, 32, 1))
        graph.want("rope", graph.op("rope_ext", pairs, positions, None, *settings))
        turned = np.frombuffer(graph.run_here(NATIVE[0], threads=1)["rope"], np.float32)
    angles = positions[:, None] * base ** (-np.arange(64) / 64)
    exact = np.hstack([np.cos(angles), np.sin(angles)]).ravel()
    assert np.abs(turned - exact).max() < 2**-24


def test_each_kind_of_machine_builds_its_own_variants_and_may_fail_to():
    x86, arm = extensions_on("linux", "x86_64"), extensions_on("linux", "aarch64")
    mac = extensions_on("darwin", "arm64")
    assert list(arm) == list(mac) == list(ARM_CORES) and {*x86, *arm} == set(VARIANTS)
    assert all(extension.optional for extension in (*x86.values(), *arm.values(), *mac.values()))
    assert extensions_on("linux", "armv7l") == extensions_on("darwin", "x86_64") == {}


def test_a_build_for_another_machine_has_that_machines_variants(monkeypatch):
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", "linux-aarch64")
    assert list(extensions_on("linux", "x86_64")) == list(ARM_CORES)
