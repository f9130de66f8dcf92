"""What a checkpoint of Llama's kind becomes in a GGUF file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR, TENSOR_NAMES, GGUFWriter, get_tensor_name_map
from numpy.typing import NDArray

from sdcpd.errors import UserError
from sdcpd.puller.conversion.architectures import USE_GGUF, Architecture
from sdcpd.puller.conversion.checkpoint import StoredTensor
from sdcpd.puller.conversion.vocabulary import DecoderVocabulary

# What every such architecture holds in each of its layers.
_LAYER_TENSORS = (
    MODEL_TENSOR.ATTN_NORM,
    MODEL_TENSOR.ATTN_Q,
    MODEL_TENSOR.ATTN_K,
    MODEL_TENSOR.ATTN_V,
    MODEL_TENSOR.ATTN_OUT,
    MODEL_TENSOR.FFN_NORM,
    MODEL_TENSOR.FFN_GATE,
    MODEL_TENSOR.FFN_UP,
    MODEL_TENSOR.FFN_DOWN,
)


class Decoder:
    """The Recipe for Llama and the families that are built like it."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._architecture = Architecture(config)
        self._vocabulary = DecoderVocabulary(folder, config)
        self.architecture = self._architecture.name

    def write(self, writer: GGUFWriter, tensors: dict[str, StoredTensor]) -> None:
        self._architecture.write(writer)
        self._vocabulary.write(writer, tensors["token_embd.weight"].shape[0])

    def computed_tensors(self) -> dict[str, NDArray[np.float32]]:
        return self._architecture.computed_tensors()

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        architecture = self._architecture
        names = get_tensor_name_map(architecture.kind, architecture.num_layers)
        expected = ["token_embd", "output_norm", "output"] + [
            TENSOR_NAMES[part].format(bid=layer)
            for layer in range(architecture.num_layers)
            for part in _LAYER_TENSORS
        ]
        tensors = {}
        for tensor in stored:
            stem, _, suffix = tensor.name.rpartition(".")
            if suffix == "inv_freq":  # llama.cpp computes RoPE's frequencies itself
                continue
            if (name := names.get_name(stem)) not in expected:
                raise UserError(
                    f"The tensor {tensor.name} is not part of the model that config.json "
                    f"describes. {USE_GGUF}"
                )
            tensors[f"{name}.{suffix}"] = tensor
        if architecture.ties_embeddings:
            expected.remove("output")
            tensors.pop("output.weight", None)
        for name in expected:
            if f"{name}.weight" not in tensors:
                raise UserError(
                    f"The safetensors lack {name}; fetch every model*.safetensors file."
                )
        return tensors

    def arranged(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if ".attn_q." in name or ".attn_k." in name:
            return _interleaved_for_rope(values, self._architecture.head_size)
        return values


def _interleaved_for_rope(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders each head's rows so that its two halves alternate.

    RoPE pairs dimension i of a head with i + size/2 in transformers, but with its neighbour in
    llama.cpp.
    """
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)
