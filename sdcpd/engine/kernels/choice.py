"""Decides whether a worker runs on our kernels or on llama.cpp's, and attaches ours."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass

from sdcpd.engine import library
from sdcpd.engine.kernels.native import WEIGHT_TYPES, Kernels, supported_variants

ABI_RELEASE = "0.3.38"
# Using ours turns llama.cpp's own repacking off, so ours must cover nearly all of the work.
MIN_COVERED_SHARE = 0.9


@dataclass(frozen=True)
class KernelPath:
    ours: Kernels | None
    reason: str = ""
    covers_every_matrix: bool = False

    @property
    def does_all_sums(self) -> bool:
        """Known once a context exists. Only then are logits independent of the batch."""
        return bool(self.ours and self.covers_every_matrix and not self.ours.has_declined_attention)

    def __str__(self) -> str:
        return f"sdcpd {self.ours.variant}" if self.ours else f"llama.cpp ({self.reason})"


def attach_kernels(
    setting: str, matrix_bytes: Mapping[int, int], uses_gpu: bool = False
) -> KernelPath:
    """Call once in a process, before its model loads; ours then join every context it creates.

    `setting` is auto, off or a variant's name; `matrix_bytes` is the model's weights by ggml type.
    """
    if setting == "off":
        return KernelPath(None, "ours are turned off")
    if uses_gpu:
        return KernelPath(None, "this worker uses a GPU")
    variants = [name for name in supported_variants() if setting in ("auto", name)]
    if not variants:
        needed = "AVX2" if setting == "auto" else setting
        return KernelPath(None, f"ours need x86-64 Linux with {needed}")
    covered = sum(size for kind, size in matrix_bytes.items() if kind in WEIGHT_TYPES)
    if covered < MIN_COVERED_SHARE * sum(matrix_bytes.values()):
        return KernelPath(None, "ours do not cover this file's weight types")
    if library.VERSION != ABI_RELEASE:
        return KernelPath(None, f"ours need llama-cpp-python {ABI_RELEASE}")
    try:
        kernels = Kernels(variants[0])
    except OSError as error:
        return KernelPath(None, str(error))
    if not kernels.passes_self_check():
        return KernelPath(None, "ours failed their self-check")

    libllama = library.llama._lib
    load = libllama.ggml_backend_load
    load.restype, load.argtypes = ctypes.c_void_p, [ctypes.c_char_p]
    if not (kernels.bind(libllama._handle) and load(os.fsencode(kernels.path))):
        return KernelPath(None, "this ggml's binary interface is not the one ours were written for")
    # Otherwise llama.cpp uses a form of attention that we do not claim when sessions share a pass.
    os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"
    return KernelPath(kernels, covers_every_matrix=covered == sum(matrix_bytes.values()))
