"""Calls the compiled kernels directly, and checks them against plain arithmetic."""

import ctypes
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from numpy.typing import NDArray

from sdcpd.config.tuning import Tuning
from sdcpd.engine.kernels.binary import library_path, open_library, tune
from sdcpd.engine.kernels.team_size import TeamSize, Usage

Floats = NDArray[np.float32]
Type = GGMLQuantizationType

# The types in weight_types.h, each with the offsets of the float16 scales in one of its blocks.
WEIGHT_TYPES: dict[Type, list[int]] = {
    Type.F32: [],
    Type.F16: [],
    Type.BF16: [],
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q8_0: [0],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
    Type.MXFP4: [],
}
FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)


class _Heads(ctypes.Structure):
    """Mirrors `struct heads` in kernels.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("step", ctypes.c_size_t),
        ("head_step", ctypes.c_size_t),
    )


class _Attention(ctypes.Structure):
    """Mirrors `struct attention` in kernels.h."""

    _fields_ = (
        ("inputs", _Heads * 3),
        ("mask", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 5),
        ("scale", ctypes.c_float),
        ("soft_cap", ctypes.c_float),
        ("sinks", ctypes.c_void_p),
    )


class Kernels:
    """The shared library of one variant, opened but not yet known to ggml.

    In a worker ggml calls the library itself; `matmul` and `attend` serve the self-check and the
    tests. Raises OSError if this variant was not built or cannot be loaded.
    """

    def __init__(self, variant: str) -> None:
        self.variant = variant
        self.path = library_path(variant)
        self.digest = hashlib.sha256(Path(self.path).read_bytes()).digest()
        self._library = open_library(variant)
        self._team_size: TeamSize | None = None

    def tune(self, tuning: Tuning, fixed_threads: bool) -> None:
        """Call it before a model loads. Without `fixed_threads`, the team adapts to other loads."""
        tune(self._library, tuning)
        usage = Usage.in_dll(self._library, "sdcpd_usage")
        self._team_size = None if fixed_threads else TeamSize(usage)

    def bind(self, libllama: int) -> bool:
        """Finds ggml's functions through libllama's handle; False if they are not as expected."""
        return bool(self._library.sdcpd_bind(libllama))

    def use_threads(self, most: int) -> int:
        """Sets the count of threads for the next pass, and returns it."""
        count = self._team_size.for_next_pass(most) if self._team_size else most
        self._library.sdcpd_use_threads(count)
        return count

    def weigh_only(self, num_outputs: int, num_common: int, rare: Sequence[int]) -> None:
        """Has the output matrix compute only its first outputs and the `rare` ones, which ascend.

        The other logits are then whatever lay in their place. `num_outputs` of 0 ends this.
        """
        tokens = (ctypes.c_int32 * len(rare))(*rare)
        if not self._library.sdcpd_weigh_only(num_outputs, num_common, tokens, len(rare)):
            raise MemoryError

    @property
    def declined(self) -> frozenset[str]:
        """ggml's names for the kinds of operation of which we have left at least one to it."""
        names = itertools.takewhile(bool, map(self._library.sdcpd_declined, itertools.count()))
        return frozenset(name.decode() for name in names)

    def matmul(
        self,
        kind: Type,
        weights: NDArray[np.uint8],
        rows: Floats,
        threads: int,
        experts: NDArray[np.int32] | None = None,
    ) -> Floats:
        """Multiplies rows by weights. With `experts`, each row picks one of several matrices."""
        num_experts, num_outputs = (1, *weights.shape)[-3:-1]
        out = np.empty((len(rows), num_outputs), np.float32)
        rows = np.ascontiguousarray(rows)
        matrix = self._library.sdcpd_pack(
            kind, weights.ctypes.data, rows.shape[1], num_outputs, num_experts, threads
        )
        if not matrix:
            raise MemoryError
        choices = None if experts is None else experts.ctypes.data
        done = self._library.sdcpd_matmul(
            matrix, rows.ctypes.data, choices, out.ctypes.data, len(rows), threads
        )
        self._library.sdcpd_free_matrix(matrix)
        if not done:
            raise MemoryError
        return out

    def attend(
        self,
        queries: Floats,
        keys: NDArray[np.float16],
        values: NDArray[np.float16],
        visible: NDArray[np.bool_],
        threads: int,
        soft_cap: float = 0,
        sinks: Floats | None = None,
    ) -> Floats:
        """Computes attention. Arrays are [row or cell][head][dimension], `visible` [row][cell]."""
        mask = np.ascontiguousarray(np.where(visible, 0, -np.inf), np.float16)
        out = np.empty(queries.shape, np.float32)
        num_rows, num_heads, size = queries.shape
        arguments = _Attention(
            tuple(_Heads(a.ctypes.data, *a.strides[:2]) for a in (queries, keys, values)),
            mask.ctypes.data,
            out.ctypes.data,
            (num_rows, len(keys), num_heads, keys.shape[1], size),
            size**-0.5,
            soft_cap,
            None if sinks is None else sinks.ctypes.data,
        )
        if not self._library.sdcpd_attend(ctypes.byref(arguments), threads):
            raise MemoryError
        return out

    def passes_self_check(self) -> bool:
        """Returns whether attention and every type's matmul agree with plain arithmetic."""
        random = np.random.default_rng(0)
        rows = random.standard_normal((9, 256), np.float32)
        for kind in WEIGHT_TYPES:
            weights = random_weights(kind, 20, 256, random)
            expected = plain_matmul(kind, weights, rows)
            # A few rows and many have code of their own.
            for count in (3, len(rows)):
                if not _close(self.matmul(kind, weights, rows[:count], 2), expected[:count]):
                    return False
        queries = random.standard_normal((3, 4, 64), np.float32)
        keys, values = random.standard_normal((2, 40, 2, 64)).astype(np.float16)
        visible = np.tri(3, 40, 30, dtype=bool)
        expected = plain_attention(queries, keys, values, visible)
        return _close(self.attend(queries, keys, values, visible, 2), expected)


def _close(actual: Floats, expected: NDArray[np.float64]) -> bool:
    return bool(np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max())


def random_weights(
    kind: Type, num_outputs: int, num_inputs: int, random: np.random.Generator
) -> NDArray[np.uint8]:
    """Returns a random matrix as a GGUF file would hold it, with scales of an ordinary size."""
    if kind in FLOAT_TYPES:
        floats = random.standard_normal((num_outputs, num_inputs), np.float32)
        return quantize(floats, kind).view(np.uint8)
    block_length, block_bytes = GGML_QUANT_SIZES[kind]
    shape = (num_outputs, num_inputs // block_length)
    blocks = random.integers(0, 256, (*shape, block_bytes), np.uint8)
    for offset in WEIGHT_TYPES[kind]:
        scales = random.uniform(-0.01, 0.01, (*shape, 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = random.integers(118, 124, shape)  # its scale is a power of two
    return blocks.reshape(num_outputs, -1)


def plain_matmul(kind: Type, weights: NDArray[np.uint8], rows: Floats) -> NDArray[np.float64]:
    """Multiplies in numpy, with activations rounded as the kernels do for quantised weights."""
    exact = dequantize(weights, kind).astype(np.float64)
    if kind in FLOAT_TYPES:
        return np.asarray(np.einsum("ri,oi->ro", rows, exact))
    blocks = rows.reshape(len(rows), -1, 256 if kind == Type.Q4_K else 32)
    top = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(1e-30))
    # A scale keeps 12 significant bits.
    scales = (((top / 127).view(np.uint32) + 0x800) >> 12 << 12).view(np.float32)
    rounded = np.rint(blocks * (127 / top)).astype(np.float64) * scales
    return np.asarray(np.einsum("ri,oi->ro", rounded.reshape(rows.shape), exact))


def plain_attention(
    queries: Floats,
    keys: NDArray[np.float16],
    values: NDArray[np.float16],
    visible: NDArray[np.bool_],
    soft_cap: float = 0,
    sinks: Floats | None = None,
) -> NDArray[np.float64]:
    """Computes in numpy what `Kernels.attend` should give."""
    group_size = queries.shape[1] // keys.shape[1]
    k, v = (a.astype(np.float64).repeat(group_size, axis=1) for a in (keys, values))
    scores = np.einsum("rhd,chd->hrc", queries, k) / np.sqrt(queries.shape[2])
    scores = np.where(
        visible, soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores, -np.inf
    )
    top = scores.max(axis=2, keepdims=True)
    weights = np.exp(scores - top)
    sink_weights = 0 if sinks is None else np.exp(sinks[:, None, None] - top)
    weights /= weights.sum(axis=2, keepdims=True) + sink_weights
    return np.asarray(np.einsum("hrc,chd->rhd", weights, v))
