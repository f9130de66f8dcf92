"""Loads a file's MTP head as its placement says."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from sdcpd.drafter.mtp_head import MtpHead
from sdcpd.drafter.output_matrix import OutputMatrix
from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.engine.llama import LlamaModel
from sdcpd.errors import UserError
from sdcpd.models.gguf_names import part_paths
from sdcpd.objects.hidden_rows import HiddenRows
from sdcpd.planning.placement import ModelPlacement


def load_head(
    placement: ModelPlacement,
    kernels: KernelPath,
    context: int,
    sessions: int,
    threads: int,
    share_of: Callable[[int], int],
    target_rows: HiddenRows,
) -> MtpHead:
    file = placement.file
    if file.mtp_head is None:
        raise UserError(f"{file.name} has no MTP head.")
    path = Path(file.path)
    layer = LlamaModel(
        path,
        kernels,
        context,
        placement.num_sequences(sessions),
        threads,
        placement.gpu_layers,
        placement.kv_type,
        share_of,
        as_head=True,
    )
    _release_pages(path)
    output = OutputMatrix(path, file.mtp_head.layer, partial(share_of, threads))
    return MtpHead(layer, output, target_rows)


def _release_pages(path: Path) -> None:
    """Drops the pages of the whole model that llama.cpp has mapped. The head's come back."""
    if sys.platform != "linux":
        return
    parts = {part.resolve() for part in part_paths(path)}
    for mapping in psutil.Process().memory_maps(grouped=False):
        if Path(mapping.path) in parts:
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
