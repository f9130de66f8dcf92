"""Turns a safetensors checkpoint into a GGUF file, and a second for a model that sees."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, LlamaFileType, quants
from numpy.typing import NDArray

from sdcpd.engine.library import quantise
from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import weight_files
from sdcpd.models.progress import progress
from sdcpd.puller.conversion import idefics3
from sdcpd.puller.conversion.bert import Bert
from sdcpd.puller.conversion.checkpoint import list_tensors, read_json
from sdcpd.puller.conversion.decoder import Decoder
from sdcpd.puller.conversion.recipe import USE_GGUF, Recipe

# Each with an upper bound on its size, as a share of the 16-bit weights.
QUANTISATIONS = {"F16": 1.0, "Q8_0": 0.55, "Q4_0": 0.4, "Q4_K_M": 0.45}
# llama.cpp adds rows of these to 32-bit floats as they are stored.
_FULL_PRECISION = ("position_embd.weight", "token_types.weight", "v.position_embd.weight")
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
        self._recipe: Recipe
        self._projector: Recipe | None = None
        with _reading_settings():
            if config.get("model_type") in idefics3.MODEL_TYPES:
                self._recipe = idefics3.Idefics3Text(folder, config)
                self._projector = idefics3.Idefics3Projector(folder, config)
            else:
                recipe = Bert if config.get("model_type") == "bert" else Decoder
                self._recipe = recipe(folder, config)

    def convert(self, target: Path) -> None:
        """Writes the model to `target`, and its projector, if it has one, beside it."""
        self._convert_model(target)
        if self._projector:
            # An encoder's errors reach every row of an image, so it never gets fewer than 8 bits.
            precision = "F16" if self._quantisation == "F16" else "Q8_0"
            stem = target.stem.removesuffix(f"-{self._quantisation}")
            projector = target.with_name(f"mmproj-{stem}-{precision}.gguf")
            self._write(self._projector, projector, precision, "Converting the projector")

    def _convert_model(self, target: Path) -> None:
        if self._quantisation == "F16":
            self._write(self._recipe, target, "F16", "Converting")
            return
        if isinstance(self._recipe, Bert) and self._quantisation.startswith("Q4"):
            print(_FOUR_BIT_ADVICE.format(self._quantisation), file=sys.stderr, flush=True)
        f16 = target.with_suffix(".f16")
        try:
            self._write(self._recipe, f16, "F16", "Converting")
            with progress(f"Quantising to {self._quantisation}") as report:
                quantise(f16, target, self._quantisation, report)
        finally:
            f16.unlink(missing_ok=True)

    def _write(self, recipe: Recipe, target: Path, precision: str, step: str) -> None:
        files = weight_files([path.name for path in self._folder.iterdir()])
        tensors = recipe.named(t for file in files for t in list_tensors(self._folder / file))
        types = {name: _stored_type(name, t.shape, precision) for name, t in tensors.items()}
        with contextlib.closing(GGUFWriter(target, recipe.architecture)) as writer:
            with _reading_settings():
                writer.add_file_type(LlamaFileType[f"MOSTLY_{precision}"])
                recipe.write(writer, tensors)
                computed = recipe.computed_tensors()
            for name, values in computed.items():
                writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
            for name, tensor in tensors.items():
                block_len, block_bytes = GGML_QUANT_SIZES[types[name]]
                num_bytes = math.prod(tensor.shape) // block_len * block_bytes
                writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), num_bytes, types[name])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for values in computed.values():
                writer.write_tensor_data(values)
            with progress(step) as report:
                for done, (name, tensor) in enumerate(tensors.items(), 1):
                    values = recipe.arranged(name, tensor.load())
                    writer.write_tensor_data(_converted(name, values, types[name]))
                    report(done, len(tensors))


def _converted(name: str, values: NDArray[np.float32], kind: GGMLQuantizationType) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        converted = values if kind == GGMLQuantizationType.F32 else values.astype(np.float16)
    if not np.isfinite(converted).all():
        raise UserError(f"The tensor {name} does not fit in 16-bit floats. {USE_GGUF}")
    return quants.quantize(values, kind) if kind == GGMLQuantizationType.Q8_0 else converted


def _stored_type(name: str, shape: tuple[int, ...], precision: str) -> GGMLQuantizationType:
    """Chooses a tensor's type. Only a matrix whose rows are whole blocks can be quantised."""
    if len(shape) <= 1 or name in _FULL_PRECISION:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[precision]
    fits = len(shape) == 2 and shape[-1] % GGML_QUANT_SIZES[wanted][0] == 0
    return wanted if fits else GGMLQuantizationType.F16
