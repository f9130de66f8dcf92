"""What the converter needs to know about a family of models, and how a family refuses one."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from sdcpd.errors import UserError
from sdcpd.puller.conversion.checkpoint import StoredTensor

USE_GGUF = "Use a GGUF repository or file of this model instead."
MAX_LAYERS = 512  # llama.cpp's own limit


class Recipe(Protocol):
    """How one family's checkpoint is written. Its constructor refuses what it cannot write."""

    architecture: str

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the tensors by their GGUF names. Raises UserError for one missing or unknown."""

    def write(self, writer: GGUFWriter, tensors: dict[str, StoredTensor]) -> None:
        """Writes the settings and the vocabulary."""

    def computed_tensors(self) -> dict[str, NDArray[np.float32]]:
        """Returns the tensors that llama.cpp needs and a checkpoint lacks, by their GGUF names."""
        return {}

    def arranged(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns a tensor's values in the order in which llama.cpp expects them."""
        return values


def cannot_convert(feature: str) -> UserError:
    return UserError(f"A model with {feature} cannot be converted. {USE_GGUF}")


def unknown_tensor(name: str) -> UserError:
    return UserError(
        f"The tensor {name} is not part of the model that config.json describes. {USE_GGUF}"
    )


def missing_tensor(name: str) -> UserError:
    return UserError(f"The safetensors lack {name}; fetch every model*.safetensors file.")
