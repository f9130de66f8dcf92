"""The kernels under the address sanitiser, with every buffer of exactly the size that it needs.

Each case is a graph of its own, since the steps of one graph share the largest one's scratch space.
"""

import contextlib
import itertools
import sys
from ctypes import c_float, c_int64

import numpy as np
import pytest

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.native import GGML_QUANT_SIZES, WEIGHT_TYPES, Type, random_weights
from tests.engine.test_rowwise import cases as rowwise_cases
from tests.engine.test_rowwise import ggml
from tests.support.image_operations import IMAGE_OPERATIONS
from tests.support.kernel_builds import build_runner, extensions_on
from tests.support.kernel_graph import KernelGraph, Weights

# The widest vectors reach furthest beyond a row's end.
VARIANT = next((name for name in ("avx512", "avx2", "neon") if name in supported_variants()), None)
# Both shorten the build. With no optimisation at all it would take minutes.
QUICK = "-Og", "--param=asan-instrumentation-with-call-threshold=0"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not VARIANT, reason="our kernels do not run here"),
    pytest.mark.skipif(sys.platform != "linux", reason="the build is written for GCC on Linux"),
]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    machine = "aarch64" if VARIANT == "neon" else "x86_64"
    extension = extensions_on("linux", machine)[VARIANT]
    folder = tmp_path_factory.mktemp("sanitised")
    runner = build_runner(folder, "cc", extension, "-fsanitize=address", *QUICK)
    return ["env", "ASAN_OPTIONS=detect_leaks=0", runner]


@pytest.fixture
def checked(command):
    """Gives graphs to fill. Each must run with no report, and give the ordinary build's bits."""
    thread_counts = itertools.cycle((1, 3, 2, 5, 4))

    @contextlib.contextmanager
    def new_graph(for_images=False):
        with contextlib.closing(KernelGraph(for_images)) as graph:
            yield graph
            assert graph.run_by(command, next(thread_counts)) == graph.run_here(VARIANT, 1)

    return new_graph


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def weights(kind, num_outputs, num_inputs, num_experts=1):
    stored = random_weights(kind, num_experts * num_outputs, num_inputs, np.random.default_rng(0))
    return Weights(kind, stored.reshape(num_experts, num_outputs, -1), num_inputs)


def choices(num_tokens):
    """Two of five experts for each token. All choose expert 4, and none chooses expert 3."""
    return np.array([[token % 3, 4] for token in range(num_tokens)], np.int32)


def matmul(graph, kind, num_outputs, num_inputs, num_rows):
    return graph.op("mul_mat", weights(kind, num_outputs, num_inputs), floats(num_rows, num_inputs))


def attention(graph, num_rows, num_cells, heads, kv_heads, size, has_sinks=False):
    """The rows see ever more cells, and the last sees all. If cells are few, the first see none."""
    mask = np.where(np.tri(num_rows, num_cells, num_cells - num_rows), 0, -np.inf)
    cache = floats(2, num_cells, kv_heads, size).astype(np.float16)
    inputs = [graph.op("permute", a, 0, 2, 1, 3) for a in (floats(num_rows, heads, size), *cache)]
    op = graph.op("flash_attn_ext", *inputs, mask.astype(np.float16), *map(c_float, (0.1, 0, 0)))
    if has_sinks:
        ggml("flash_attn_ext_add_sinks", op, graph.tensor(floats(heads)), result=None)
    return op


def delta_rule(graph, size, num_tokens, num_snapshots):
    """For two sequences, with three heads of values and one of keys."""
    queries, keys = floats(2, 2, num_tokens, 1, size) / size**0.5
    values, rates = floats(2, num_tokens, 3, size), np.full((2, num_tokens, 3, 1), 0.5, np.float32)
    inputs = queries, keys, values, -rates, rates, floats(2, 3, size, size)
    return graph.op("gated_delta_net", *inputs, c_int64(num_snapshots))


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_matmul_stays_within_its_buffers(checked, kind):
    block = max(32, GGML_QUANT_SIZES[kind][0])
    # Outputs that fill no whole panel; and rows for part of a step, a whole tile, and two tiles.
    for num_outputs, num_blocks, num_rows in ((1, 1, 1), (47, 3, 7), (17, 3, 64), (33, 5, 65)):
        with checked() as graph:
            graph.want("out", matmul(graph, kind, num_outputs, num_blocks * block, num_rows))
    for num_tokens, inputs_a_token in ((1, 1), (67, 2)):
        with checked() as graph:
            rows = floats(num_tokens, inputs_a_token, block)
            op = graph.op("mul_mat_id", weights(kind, 9, block, 5), rows, choices(num_tokens))
            graph.want("out", op)


@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("num_rows", [1, 16, 17])  # a thread has its own room for 16 of this width
def test_products_that_share_an_input_stay_within_their_buffers(checked, num_rows, has_experts):
    with checked() as graph:
        rows = graph.tensor(floats(num_rows, 1, 256))
        chosen = graph.tensor(choices(num_rows))
        for kind in (Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.Q4_0, Type.F16):
            if has_experts:
                graph.want(kind, graph.op("mul_mat_id", weights(kind, 19, 256, 5), rows, chosen))
            else:
                graph.want(kind, graph.op("mul_mat", weights(kind, 19, 256), rows))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"),
    [(1, 1, 32), (9, 3, 64), (7, 7, 96), (8, 2, 160), (5, 1, 256), (2, 1, 512)],
)
def test_attention_stays_within_its_buffers(checked, heads, kv_heads, size):
    for num_rows, num_cells in ((1, 1), (1, 49), (2, 16), (3, 17), (5, 3), (17, 33), (16, 95)):
        with checked() as graph:
            op = attention(graph, num_rows, num_cells, heads, kv_heads, size, num_rows % 2)
            graph.want("out", op)


@pytest.mark.parametrize("num_tokens", [1, 7])  # too few for more than one thread, and enough
def test_the_row_wise_operations_stay_within_their_buffers(checked, num_tokens):
    for name, arguments, is_ours in rowwise_cases(num_tokens):
        if is_ours:
            with checked() as graph:
                graph.want(name, graph.op(name, *arguments))


@pytest.mark.parametrize("operations", IMAGE_OPERATIONS)
def test_the_operations_for_images_stay_within_their_buffers(checked, operations):
    """Each graph has one case more. Most need more scratch space than all before them."""
    with contextlib.closing(KernelGraph()) as graph:
        num_cases = len(list(operations(graph, np.random.default_rng(0))))
    for count in range(1, num_cases + 1):
        with checked(for_images=True) as graph:
            for label, op, _ in itertools.islice(
                operations(graph, np.random.default_rng(0)), count
            ):
                graph.want(label, op)


@pytest.mark.parametrize("states_are", ["left", "written in place", "copied"])
def test_the_recurrence_stays_within_its_buffers(checked, states_are):
    for size, num_tokens, num_snapshots in ((16, 1, 1), (48, 5, 3), (80, 2, 4), (256, 2, 1)):
        with checked() as graph:
            rule = delta_rule(graph, size, num_tokens, num_snapshots)
            graph.want("rule", rule)
            if states_are == "copied":  # a step in between keeps the rule from writing them there
                graph.want("between", graph.op("silu", floats(16)))
            if states_are != "left":
                memory = floats(min(num_tokens, num_snapshots), 2, 3 * size * size)
                output_bytes = 4 * 2 * num_tokens * 3 * size
                layout = *memory.shape[::-1], *memory.strides[1::-1], output_bytes
                states = graph.op("view_3d", rule, *map(c_int64, layout))
                graph.want("states", graph.op("cpy", states, memory))


@pytest.mark.parametrize(
    "build",
    [
        lambda graph: matmul(graph, Type.Q4_0, 17, 96, 3),
        lambda graph: attention(graph, 3, 17, 2, 1, 32),
        lambda graph: graph.op("add", floats(3, 48), floats(48)),
        lambda graph: delta_rule(graph, 16, 2, 1),
    ],
    ids=["matmul", "attention", "row-wise", "recurrence"],
)
def test_any_buffer_that_is_a_byte_short_is_reported(command, build):
    with contextlib.closing(KernelGraph()) as graph:
        op = build(graph)
        graph.want("out", op)
        quiet = [command[0], f"{command[1]}:symbolize=0", command[2]]
        for tensor in (*graph.inputs, op):
            with pytest.raises(AssertionError, match="ERROR: AddressSanitizer"):
                graph.run_by(quiet, 1, too_short=tensor)
