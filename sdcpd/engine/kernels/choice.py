"""Decides whether a worker runs on our kernels or on llama.cpp's, and attaches ours."""

import logging
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_void_p
from dataclasses import dataclass

from sdcpd.config.settings import PAGED, SLOWER
from sdcpd.config.tuning import UNTUNED, Tuning
from sdcpd.engine import library
from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.native import Kernels

log = logging.getLogger(__name__)

ABI_RELEASE = "0.3.38"
# The operations whose result, in ggml, depends on the batch; and what it means if we decline one.
BATCH_DEPENDENT = {
    "MUL_MAT": "some matrices are of a type or shape that our kernels lack",
    "MUL_MAT_ID": "some experts are of a type or shape that our kernels lack",
    "FLASH_ATTN_EXT": "our kernels lack this kind of attention, or this type of KV",
    "TOP_K": "its sparse attention chooses among equal scores by where they lie in memory",
}
# These compute nothing, or only pick a few rows.
TRIVIAL = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "GET_ROWS"})
OUR_BACKEND, RIVAL_BACKEND = b"sdcpd", b"BLAS"
# Its place in `devices` in backend.c.
IMAGE_DEVICE = 1
NEEDS = {
    "auto": "x86-64 Linux with AVX2 or 64-bit Arm with dot products",
    "i8mm": "64-bit Arm with i8mm",
    "neon": "64-bit Arm with dot products",
}


@dataclass(frozen=True)
class KernelPath:
    """The kernels that this process computes with: ours, or llama.cpp's for a given `reason`.

    llama.cpp offers us its operations when it creates a context, so what is said here about
    the work that we do holds only once a context exists.
    """

    ours: Kernels | None
    reason: str = ""
    # Whether llama.cpp may copy the weights into a layout of its own.
    may_repack: bool = True

    @property
    def digest(self) -> bytes:
        """The SHA-256 of our kernels' binary that is in use. It is empty for llama.cpp's."""
        return self.ours.digest if self.ours else b""

    @property
    def why_inexact(self) -> str | None:
        """The reason why logits depend on the batch, or None if they do not."""
        if self.ours is None:
            return f"it runs on llama.cpp's kernels: {self.reason}"
        declined = self.ours.declined
        return next((reason for op, reason in BATCH_DEPENDENT.items() if op in declined), None)

    @property
    def does_all_sums(self) -> bool:
        return self.why_inexact is None

    @property
    def does_all_work(self) -> bool:
        """Whether a pass is one piece of work for our threads, with next to nothing for ggml's."""
        return bool(self.ours and self.ours.declined <= TRIVIAL)

    def __str__(self) -> str:
        return f"sdcpd {self.ours.variant}" if self.ours else f"llama.cpp ({self.reason})"


def attach_kernels(
    setting: str, uses_gpu: bool = False, tuning: Tuning = UNTUNED, fixed_threads: bool = False
) -> KernelPath:
    """Chooses the kernels of this process. Call it once, before the model loads.

    `setting` is auto, off, SLOWER, PAGED or a variant's name. Here auto is the best variant that
    works. Whatever ours do not cover stays with ggml.
    ggml keeps its backends for the whole process, and so do we our tuning, our thread count and the
    note of declined operations. A process that attaches ours must therefore load only one model.
    """
    if setting == "off":
        return KernelPath(None, "ours are turned off")
    if uses_gpu:
        return KernelPath(None, "this worker uses a GPU")
    if setting == PAGED:
        reason = "the model is larger than the memory, so its experts are read from disk as needed"
        return KernelPath(None, reason, may_repack=False)
    if setting == SLOWER:
        return KernelPath(None, "they beat ours when both were timed on this machine")
    variants = [name for name in supported_variants() if setting in ("auto", name)]
    if not variants:
        needed = NEEDS.get(setting, f"x86-64 Linux with {setting}")
        return KernelPath(None, f"ours need {needed}, and OpenMP to be built")
    if library.VERSION != ABI_RELEASE:
        return KernelPath(None, f"ours need llama-cpp-python {ABI_RELEASE}")
    try:
        kernels = _first_that_works(variants)
        _register_with_ggml(kernels)
    except OSError as error:
        return KernelPath(None, str(error))
    kernels.tune(tuning, fixed_threads)
    return KernelPath(kernels)


def image_device() -> int:
    """Returns the ggml device of our kernels for projectors, once they are attached."""
    registry = library.ggml_function("backend_reg_by_name", c_void_p, c_char_p)(OUR_BACKEND)
    device_at = library.ggml_function("backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
    return int(device_at(registry, IMAGE_DEVICE))


def _first_that_works(variants: Sequence[str]) -> Kernels:
    *faster, slowest = variants
    for variant in faster:
        try:
            return _checked(variant)
        except OSError as error:
            log.warning("Trying slower kernels than %s: %s", variant, error)
    return _checked(slowest)


def _checked(variant: str) -> Kernels:
    """Opens a variant, or raises OSError with the reason why it cannot be used here."""
    kernels = Kernels(variant)
    if not kernels.passes_self_check():
        raise OSError("ours failed their self-check")
    return kernels


def _register_with_ggml(kernels: Kernels) -> None:
    library.start_backend()
    rival = library.ggml_function("backend_reg_by_name", c_void_p, c_char_p)(RIVAL_BACKEND)
    load = library.ggml_function("backend_load", c_void_p, c_char_p)
    if not (kernels.bind(library.llama._lib._handle) and load(os.fsencode(kernels.path))):
        raise OSError("this ggml's binary interface is not the one ours were written for")
    # A Mac's llama.cpp comes with BLAS, which would take the matrices of large passes before we
    # were asked. Logits would then depend on the batch, and we would not know.
    if rival:
        library.ggml_function("backend_unload", None, c_void_p)(rival)
    # When sessions share a pass, llama.cpp would give attention a list of KV rows for each, a form
    # that our kernel does not take. Its only switch for that is a variable. Unlike `os.environ`,
    # `putenv` shows it to C alone, so what our modules see does not depend on this call.
    os.putenv("LLAMA_KV_ROWS_DISABLE", "1")
