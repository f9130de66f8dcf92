"""Turns an MTP head's rows into logits, reading only a part of the output matrix.

The whole matrix is several times the size of the head, and would be most of a step. But a
vocabulary lists its tokens in about the order of their frequency, and a rare token that comes next
has usually come before. So a step weighs the first tokens and those of the recent text. The others
cannot be drafted, which never changes the output.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sdcpd.engine.ggml_matmul import matmul
from sdcpd.errors import UserError
from sdcpd.models.gguf_header import TensorInfo, read_header
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.mtp import COMMON_TOKENS
from sdcpd.objects.hidden_rows import Rows
from sdcpd.protocol.messages import BAN
from sdcpd.protocol.sampling import Logits

RECENT_TOKENS = 2048
# A language whose tokens come late in the vocabulary needs all of it. It shows in a share of rare
# tokens above this, among the last so many.
MAX_RARE_SHARE = 0.4
JUDGED_TOKENS = 128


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
        recent = [np.array(text[-RECENT_TOKENS:]) for text in texts]
        needs_all = np.array([self._is_mostly_rare(tokens) for tokens in recent])
        for group, end in ((needs_all, None), (~needs_all, self._num_common)):
            if group.any():
                logits[group, :end] = self._product(slice(end), rows[group])
        for index in np.flatnonzero(~needs_all):
            rare = np.unique(recent[index][recent[index] >= self._num_common])
            if len(rare):
                logits[index, rare] = self._product(rare, rows[index : index + 1])[0]
        return logits

    def _is_mostly_rare(self, tokens: np.ndarray) -> bool:
        # Each counts once, or a template's few control tokens would decide for a short chat.
        distinct = np.unique(tokens[-JUDGED_TOKENS:])
        return bool(np.mean(distinct >= self._num_common) > MAX_RARE_SHARE)

    def _product(self, tokens: slice | np.ndarray, rows: Rows) -> Logits:
        return matmul(self._kind, self._weights[tokens], rows, self._threads())
