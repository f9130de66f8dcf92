"""Turns a safetensors checkpoint into a GGUF file."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, LlamaFileType
from numpy.typing import NDArray

from sdcpd.engine.library import quantise
from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import weight_files
from sdcpd.models.progress import progress
from sdcpd.puller.conversion.bert import Bert
from sdcpd.puller.conversion.checkpoint import StoredTensor, list_tensors, read_json
from sdcpd.puller.conversion.decoder import Decoder
from sdcpd.puller.conversion.recipe import USE_GGUF, Recipe

# Each with an upper bound on its size, as a share of the 16-bit weights.
QUANTISATIONS = {"F16": 1.0, "Q8_0": 0.55, "Q4_0": 0.4, "Q4_K_M": 0.45}
# llama.cpp adds rows of these to 32-bit floats as they are stored.
_FULL_PRECISION = ("position_embd.weight", "token_types.weight")
_FOUR_BIT_ADVICE = (
    "In {}, a model this small gives results that differ a little from the original's. To get the "
    "same ones, as an index that was built elsewhere needs, end the model's name with :F16."
)


def space_needed(weight_bytes: int, quantisation: str) -> int:
    """Returns the bytes of the F16 file and the quantised one, which briefly exist together."""
    share = 1 if quantisation == "F16" else 1 + QUANTISATIONS[quantisation]
    return round(weight_bytes * share)


@contextlib.contextmanager
def _reading_settings() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"The model's settings lack or misstate {error}. {USE_GGUF}") from None


class Converter:
    """Converts the checkpoint in one folder, a tensor at a time.

    The constructor reads only the small files of settings, and refuses whatever it can from those,
    so that a caller need not fetch gigabytes of weights in vain. Only `convert` needs the weights.
    """

    def __init__(self, folder: Path, quantisation: str) -> None:
        if quantisation not in QUANTISATIONS:
            raise UserError(
                f"Safetensors can be converted to {', '.join(QUANTISATIONS)}, not {quantisation}. "
                "Choose one of those, or use a GGUF repository."
            )
        self._folder = folder
        self._quantisation = quantisation
        config = read_json(folder / "config.json")
        with _reading_settings():
            recipe = Bert if config.get("model_type") == "bert" else Decoder
            self._recipe: Recipe = recipe(folder, config)

    def convert(self, target: Path) -> None:
        if self._quantisation == "F16":
            self._write_f16(target)
            return
        if isinstance(self._recipe, Bert) and self._quantisation.startswith("Q4"):
            print(_FOUR_BIT_ADVICE.format(self._quantisation), file=sys.stderr, flush=True)
        f16 = target.with_suffix(".f16")
        try:
            self._write_f16(f16)
            with progress(f"Quantising to {self._quantisation}") as report:
                quantise(f16, target, self._quantisation, report)
        finally:
            f16.unlink(missing_ok=True)

    def _write_f16(self, target: Path) -> None:
        files = weight_files([path.name for path in self._folder.iterdir()])
        tensors = self._recipe.named(t for file in files for t in list_tensors(self._folder / file))
        with contextlib.closing(GGUFWriter(target, self._recipe.architecture)) as writer:
            with _reading_settings():
                writer.add_file_type(LlamaFileType.MOSTLY_F16)
                self._recipe.write(writer, tensors)
                computed = self._recipe.computed_tensors()
            for name, values in computed.items():
                writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
            for name, tensor in tensors.items():
                dtype = _stored_type(name, tensor)
                writer.add_tensor_info(
                    name, tensor.shape, dtype, math.prod(tensor.shape) * dtype.itemsize
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for values in computed.values():
                writer.write_tensor_data(values)
            with progress("Converting") as report:
                for done, (name, tensor) in enumerate(tensors.items(), 1):
                    writer.write_tensor_data(self._converted(name, tensor))
                    report(done, len(tensors))

    def _converted(self, name: str, tensor: StoredTensor) -> NDArray[Any]:
        values = self._recipe.arranged(name, tensor.load())
        with np.errstate(over="ignore"):
            converted = values.astype(_stored_type(name, tensor))
        if not np.isfinite(converted).all():
            raise UserError(f"The tensor {name} does not fit in 16-bit floats. {USE_GGUF}")
        return converted


def _stored_type(name: str, tensor: StoredTensor) -> np.dtype[Any]:
    is_halved = len(tensor.shape) > 1 and name not in _FULL_PRECISION
    return np.dtype(np.float16 if is_halved else np.float32)
