"""Reads a Hugging Face checkpoint: JSON settings and safetensors weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sdcpd.errors import UserError

MAX_HEADER_BYTES = 100_000_000
# The safetensors package cannot give numpy a bfloat16, which is how most models are stored.
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The model's {path.name} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"The model's {path.name} is not a JSON object.")
    return value


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> NDArray[np.float32]:
        raw = np.fromfile(
            self.path, _STORED_AS[self.dtype], math.prod(self.shape), offset=self.offset
        )
        if self.dtype == "BF16":
            return (raw.astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return raw.astype(np.float32).reshape(self.shape)


def weight_files(names: list[str]) -> list[str]:
    """Some repositories hold a second copy of the weights under another name."""
    return sorted(
        n for n in names if n.startswith("model") and n.endswith(".safetensors") and "/" not in n
    )


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    damaged = UserError(f"{path} is truncated or damaged. Delete it and fetch it again.")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = msgspec.json.decode(
                file.read(min(length, MAX_HEADER_BYTES)), type=dict[str, Any]
            )
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except ValueError:
            raise damaged from None
    tensors = {}
    for name, entry in entries.items():
        if entry.dtype not in _STORED_AS:
            raise UserError(
                f"The weights are stored as {entry.dtype}; only BF16, F16 and F32 can be "
                "converted. Use the unquantised repository, or a GGUF one."
            )
        start, end = (8 + length + offset for offset in entry.data_offsets)
        size = math.prod(entry.shape) * np.dtype(_STORED_AS[entry.dtype]).itemsize
        if end > path.stat().st_size or end - start != size:
            raise damaged
        tensors[name] = StoredTensor(path, start, entry.dtype, entry.shape)
    return tensors
