"""Turns an MTP head's rows into logits, reading only a shortlist's part of the output matrix."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sdcpd.engine.ggml_matmul import matmul
from sdcpd.engine.shortlist import shortlist_after
from sdcpd.errors import UserError
from sdcpd.models.gguf_header import TensorInfo, read_header
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.mtp import COMMON_TOKENS
from sdcpd.objects.hidden_rows import Rows
from sdcpd.protocol.messages import BAN
from sdcpd.protocol.sampling import Logits


class OutputMatrix:
    """The output matrix of the head's `layer`, or else the target's, mapped from the file."""

    def __init__(
        self, path: Path, layer: int, threads: Callable[[], int], num_common: int = COMMON_TOKENS
    ) -> None:
        self._threads = threads
        self._num_common = num_common
        places: dict[str, tuple[TensorInfo, Path, int]] = {}
        for part in part_paths(path):
            header = read_header(part)
            places |= {t.name: (t, part, header.data_start + t.offset) for t in header.tensors}
        names = (f"blk.{layer}.nextn.shared_head_head.weight", "output.weight", "token_embd.weight")
        name = next((name for name in names if name in places), None)
        if name is None:
            raise UserError(f"{path} has no output matrix. Delete it and fetch it again.")
        tensor, part, offset = places[name]
        self._kind = tensor.kind
        mapped = np.memmap(part, np.uint8, "r", offset, tensor.num_bytes)
        self._weights = np.asarray(mapped).reshape(tensor.shape[1], -1)

    def logits(self, rows: Rows, texts: Sequence[Sequence[int]]) -> Logits:
        """Computes the logits for each row, which comes with the text that it goes on from."""
        logits = np.full((len(rows), len(self._weights)), BAN, np.float32)
        shortlists = [shortlist_after(text, len(self._weights), self._num_common) for text in texts]
        for end in {each.num_common for each in shortlists}:
            group = [each.num_common == end for each in shortlists]
            logits[group, :end] = self._product(slice(end), rows[group])
        for index, (_, rare) in enumerate(shortlists):
            if rare:
                logits[index, rare] = self._product(rare, rows[index : index + 1])[0]
        return logits

    def _product(self, tokens: slice | list[int], rows: Rows) -> Logits:
        return matmul(self._kind, self._weights[tokens], rows, self._threads())
