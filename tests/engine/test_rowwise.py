"""The light operations, each run as a graph by our back end and by ggml's own."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from sdcpd.engine import library
from sdcpd.engine.kernels import choice
from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.native import Type
from tests.support.real_engine import in_new_process

TYPES = {np.float32: Type.F32, np.float16: Type.F16, np.int32: Type.I32, np.int64: Type.I64}
PLAIN, NEOX = 0, 2
# ggml's angles come from a running product in floats, and its GELU from a table in float16.
GGMLS_ERRORS = {"rope": 3e-4, "geglu": 1e-2, "gelu": 1e-2, "swiglu": 1e-5}


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name, *arguments, result=c_void_p):
    function = library.llama._lib[f"ggml_{name}"]
    function.restype = result
    returned = function(*arguments)
    return c_void_p(returned) if result is c_void_p else returned


def tensor(context, array):
    shape = (c_int64 * array.ndim)(*array.shape[::-1])
    made = ggml("new_tensor", context, int(TYPES[array.dtype.type]), array.ndim, shape)
    ctypes.memmove(ggml("get_data", made), array.ctypes.data, array.nbytes)
    return made


def cases(tokens):
    """Each is the name of ggml's function, its arguments, and whether we should take it."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, tokens, 5, 128), np.float32)
    positions = random.integers(0, 300, tokens, np.int32)
    divisors = random.uniform(1, 8, 64).astype(np.float32)
    cells = random.permutation(50)[:tokens].astype(np.int64)

    def rope(size, mode, divisors=None, scale=1.0, yarn=0.0, gain=1.0):
        floats = map(c_float, (50_000, scale, yarn, gain, 32, 1))
        return x, positions, divisors, size, mode, 4096, *floats

    return [
        ("add", (x, y), True),
        ("add_inplace", (x, y[0, 0]), True),
        ("mul", (x, y[0]), True),
        ("mul", (x, y[..., :1].copy()), True),
        ("rms_norm", (1e-3 * x, c_float(1e-5)), True),
        ("rms_norm_inplace", (1e4 * x, c_float(1e-6)), True),
        ("rms_norm", (x[..., :100].copy(), c_float(1e-5)), False),
        ("swiglu_split", (x, y), True),
        ("swiglu_split", (200 * x, y), True),
        ("geglu_split", (x, y), True),
        ("geglu_split", (1e15 * np.abs(x) * np.sign(y), y), True),
        ("swiglu_oai", (5 * x, 5 * y, c_float(1.702), c_float(7)), True),
        *((name, (4 * x,), True) for name in ("silu", "sigmoid", "gelu", "tanh")),
        ("relu", (x,), False),
        ("mul", (np.stack([x, y]), y[:1]), True),
        ("rms_norm", (np.stack([x, y]), c_float(1e-5)), True),
        ("reglu_split", (x, y), False),
        ("scale_bias", (x, c_float(0.3), c_float(2)), True),
        ("set_rows", (np.zeros((50, 640), np.float16), x.reshape(tokens, -1), cells), True),
        ("rope_ext", rope(128, PLAIN), True),
        ("rope_ext_inplace", rope(128, NEOX, divisors), True),
        ("rope_ext_inplace", rope(32, PLAIN, scale=0.25, gain=1.2), True),
        ("rope_ext", rope(64, NEOX), True),
        ("rope_ext", rope(128, NEOX, scale=0.25, yarn=1), False),
    ]


def compute(backend, name, arguments):
    context = ggml("init", InitParams(16 << 20))
    given = [tensor(context, a) if isinstance(a, np.ndarray) else a for a in arguments]
    op = ggml(name, context, *given)
    result = None
    if ggml("backend_supports_op", backend, op, result=c_bool):
        graph = ggml("new_graph", context)
        ggml("build_forward_expand", graph, op, result=None)
        assert ggml("backend_graph_compute", backend, graph, result=c_int) == 0
        data = ctypes.string_at(ggml("get_data", op), ggml("nbytes", op, result=c_size_t))
        result = np.frombuffer(data, arguments[0].dtype)
    ggml("free", context, result=None)
    return result


def compare_with_ggml(variant):
    kernels = choice.attach_kernels(variant).ours
    ours, theirs = (ggml("backend_init_by_name", c_char_p(n), None) for n in (b"sdcpd", b"CPU"))
    for tokens in (1, 37):
        for name, arguments, is_ours in cases(tokens):
            results = []
            for threads in (1, 2, 16):
                kernels.use_threads(threads)
                results.append(compute(ours, name, arguments))
            if not is_ours:
                assert results == [None] * 3, name
                continue
            error = GGMLS_ERRORS.get(name.partition("_")[0], 1e-6)
            expected = compute(theirs, name, arguments)
            np.testing.assert_allclose(results[0], expected, 1e-5, error, err_msg=name)
            assert all(np.array_equal(result, results[0]) for result in results), name


@pytest.mark.parametrize("variant", supported_variants())
def test_they_agree_with_ggml_on_any_number_of_threads_or_are_left_to_it(variant):
    in_new_process(compare_with_ggml, variant)
