"""Reads a Hugging Face checkpoint: JSON settings and safetensors weights."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sdcpd.errors import UserError
from sdcpd.text_files import decode_text

_FLOAT_TYPES = ("BF16", "F16", "F32")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The model's {path.name} cannot be read: {error}") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"The model's {path.name} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"The model's {path.name} is not a JSON object.")
    return value


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that stays on disk until it is loaded, so that a model need not fit in memory."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def load(self) -> NDArray[np.float32]:
        # It gives numpy the bfloat16 in which most weights are stored. Importing it can take two
        # seconds, which every start of the daemon would pay.
        import ml_dtypes  # noqa: F401

        with _opened(self.path) as file:
            return np.asarray(file.get_tensor(self.name), np.float32)


def list_tensors(path: Path) -> list[StoredTensor]:
    """Lists the tensors of one file, in the order in which it holds them."""
    tensors = []
    with _opened(path) as file:
        for name in file.offset_keys():
            if name.endswith(".position_ids"):  # 0, 1, 2 and so on, which older BERTs saved
                continue
            view = file.get_slice(name)
            if view.get_dtype() not in _FLOAT_TYPES:
                raise UserError(
                    f"The weights are stored as {view.get_dtype()}; only BF16, F16 and F32 can be "
                    "converted. Use the unquantised repository, or a GGUF one."
                )
            tensors.append(StoredTensor(path, name, tuple(view.get_shape())))
    return tensors


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise UserError(
            f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None
