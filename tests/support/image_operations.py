"""The operations that our kernels take only from a projector, in shapes that fill no whole vector.

Each function yields a label, an operation of the graph, and how far ggml's result may be from ours.
"""

from ctypes import c_float, c_int, c_int64

import numpy as np

from sdcpd.engine.kernels.native import Type, random_weights
from tests.engine.test_rowwise import NEOX, PLAIN, ggml
from tests.support.kernel_graph import Weights

VISION = 24
# ggml rounds a row to the type of the weights, and its GELU to float16.
PRODUCT_ERRORS = {Type.F32: 1e-5, Type.F16: 1e-3, Type.BF16: 8e-3, Type.Q8_0: 2e-3}


def weights(kind, num_outputs, num_inputs, random):
    return Weights(kind, random_weights(kind, num_outputs, num_inputs, random), num_inputs)


def products(graph, random):
    for kind in (Type.F32, Type.F16, Type.BF16):
        for num_inputs, num_rows in ((40, 3), (128, 1), (129, 13), (304, 71)):
            rows = random.standard_normal((num_rows, num_inputs), np.float32)
            op = graph.op("mul_mat", weights(kind, 37, num_inputs, random), rows)
            yield f"{kind.name} of {num_inputs} inputs", op, PRODUCT_ERRORS[kind]


def joined_steps(graph, random):
    """A product takes over its biases and GELU only if it has a multiple of 16 outputs."""
    for num_outputs in (48, 37):
        rows = graph.tensor(random.standard_normal((9, 160), np.float32) / 8)
        kinds = Type.Q8_0, Type.F16, Type.F32
        ops = [graph.op("mul_mat", weights(kind, num_outputs, 160, random), rows) for kind in kinds]
        for kind, op in zip(kinds, ops, strict=True):
            graph.compute_next(op)
            biases = random.standard_normal(num_outputs, np.float32)
            ops[kinds.index(kind)] = graph.op("add_inplace", op, biases)
        yield f"{num_outputs} biases", ops[0], PRODUCT_ERRORS[Type.Q8_0]
        yield f"{num_outputs} biases and GELU", graph.op("gelu_inplace", ops[1]), 2e-3
        others = random.standard_normal((9, num_outputs), np.float32)
        yield f"{num_outputs} biases and rows", graph.op("add_inplace", ops[2], others), 1e-5
    for width in (72, 96):
        op = graph.op("norm", 3 + random.standard_normal((70, width), np.float32), c_float(1e-6))
        for name in ("mul_inplace", "add_inplace") * 3:
            op = graph.op(name, op, random.standard_normal(width, np.float32))
        yield f"a chain of {width} columns", op, 1e-5


def light_operations(graph, random):
    x, y = random.standard_normal((2, 23, 3, 72), np.float32)
    positions = random.integers(0, 60, 4 * 23, np.int32)
    angles = [*map(c_float, (100, 1, 0, 1, 32, 1))]
    yield "rms_norm", graph.op("rms_norm", x, c_float(1e-6)), 1e-6
    yield "clamp", graph.op("clamp", x, c_float(-0.5), c_float(1)), 0
    yield "geglu", graph.op("geglu_split", x[..., :7].copy(), y[..., :7].copy()), 2e-3
    yield "to float16", graph.op("cast", graph.op("permute", x, 0, 2, 1, 3), int(Type.F16)), 0
    sections = (c_int * 4)(18, 18, 18, 18)
    op = graph.op("rope_multi", x, positions, None, 36, sections, VISION, 4096, *angles)
    yield "rope for vision", op, 1e-4
    for mode in (PLAIN, NEOX):
        op = graph.op("rope_ext", x, positions[:23], None, 36, mode, 0, *angles)
        op = graph.op("rope_ext_inplace", op, positions[23:46], None, 36, mode, 0, *angles)
        yield f"rope by halves, mode {mode}", ggml("rope_set_offset", op, c_int64(36)), 1e-4


def attend(graph, queries, keys, values, mask=None):
    inputs = [graph.op("permute", a, 0, 2, 1, 3) for a in (queries, keys, values)]
    return graph.op("flash_attn_ext", *inputs, mask, *map(c_float, (0.25, 0, 0)))


def attention(graph, random):
    for num_rows, num_cells, heads, kv_heads, size, has_windows in (
        (1, 1, 1, 1, 16, False),
        (131, 131, 2, 2, 72, False),
        (33, 97, 4, 2, 18, False),
        (150, 150, 1, 1, 80, True),
    ):
        queries = 2 * random.standard_normal((num_rows, heads, size), np.float32)
        cache = random.standard_normal((2, num_cells, kv_heads, size)).astype(np.float16)
        windows = np.arange(num_rows) // 64
        mask = np.where(windows[:, None] == windows, 0, -np.inf).astype(np.float16)
        op = attend(graph, queries, *cache, mask if has_windows else None)
        yield f"attention of size {size}", op, 4e-3


IMAGE_OPERATIONS = products, joined_steps, light_operations, attention


def want_all(graph, operations=IMAGE_OPERATIONS):
    """Adds them to the graph's outputs, and returns the errors that are allowed, by label."""
    errors = {}
    for each in operations:
        for label, op, errors[label] in each(graph, np.random.default_rng(0)):
            graph.want(label, op)
    return errors
