"""What a checkpoint of Llama's kind becomes in a GGUF file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    MODEL_ARCH,
    MODEL_ARCH_NAMES,
    MODEL_TENSOR,
    TENSOR_NAMES,
    GGUFWriter,
    RopeScalingType,
    get_tensor_name_map,
)
from numpy.typing import NDArray

from sdcpd.errors import UserError
from sdcpd.puller.conversion.checkpoint import StoredTensor, read_json
from sdcpd.puller.conversion.recipe import (
    MAX_LAYERS,
    USE_GGUF,
    Recipe,
    cannot_convert,
    missing_tensor,
    unknown_tensor,
)
from sdcpd.puller.conversion.vocabulary import DecoderVocabulary

# llama.cpp leaves RoPE out of every fourth layer of SmolLM3, and a file cannot say otherwise.
_SMOLLM3_NO_ROPE_INTERVAL = 4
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


@dataclass(frozen=True)
class _Family:
    gguf_architecture: MODEL_ARCH
    rope_types: tuple[str, ...]
    # What transformers assumes where config.json is silent, if that differs from Llama's.
    defaults: dict[str, Any] = field(default_factory=dict)


# By config.json's `model_type`.
_FAMILIES = {
    "llama": _Family(MODEL_ARCH.LLAMA, ("default", "linear", "llama3")),
    "mistral": _Family(
        MODEL_ARCH.LLAMA,
        ("default", "linear", "llama3"),
        {"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "smollm3": _Family(
        MODEL_ARCH.SMOLLM3,
        ("default", "linear"),
        {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4},
    ),
}


class Decoder(Recipe):
    """The Recipe for Llama and the families that are built like it.

    Raises UserError unless llama.cpp would compute what transformers does, and KeyError, TypeError
    or the like for settings that are missing or malformed.
    """

    def __init__(self, folder: Path, config: dict[str, Any], template: str | None = None) -> None:
        self._model_type = str(config.get("model_type"))
        if (family := _FAMILIES.get(self._model_type)) is None:
            raise UserError(
                f"This model's architecture is {self._model_type!r}; only {', '.join(_FAMILIES)}, "
                f"idefics3, smolvlm and bert can be converted from safetensors. {USE_GGUF}"
            )
        self._config = config = family.defaults | config
        self._kind = family.gguf_architecture
        self.architecture = MODEL_ARCH_NAMES[self._kind]
        self._num_layers: int = config["num_hidden_layers"]
        self._num_heads: int = config["num_attention_heads"]
        self._head_size: int = config.get("head_dim") or config["hidden_size"] // self._num_heads
        self._ties_embeddings = bool(config.get("tie_word_embeddings"))
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
        self._theta = float(self._rope.get("rope_theta") or config.get("rope_theta", 10000))
        if feature := self._unsupported_feature(family):
            raise cannot_convert(feature)
        self._vocabulary = DecoderVocabulary(folder, config, template)
        self._generation = read_json(folder / "generation_config.json", required=False)

    def _unsupported_feature(self, family: _Family) -> str | None:
        if self._num_layers not in range(1, MAX_LAYERS + 1):
            return f"{self._num_layers!r} layers"
        if self._rope_type not in family.rope_types:
            return f"{self._rope_type} RoPE scaling"
        if self._config.get("hidden_act", "silu") != "silu":
            return "an activation other than SiLU"
        if self._config.get("quantization_config"):
            return "weights that are already quantised"
        if self._kind == MODEL_ARCH.SMOLLM3:
            return self._unsupported_in_smollm3()
        return None

    def _unsupported_in_smollm3(self) -> str | None:
        def rope_by_layer(interval: int) -> list[bool]:
            return [number % interval != 0 for number in range(1, self._num_layers + 1)]

        # In spite of its name, `no_rope_layers` holds a 1 for each layer that does use RoPE.
        uses_rope = self._config.get("no_rope_layers") or rope_by_layer(
            self._config.get("no_rope_layer_interval", _SMOLLM3_NO_ROPE_INTERVAL)
        )
        if uses_rope[: self._num_layers] != rope_by_layer(_SMOLLM3_NO_ROPE_INTERVAL):
            return "RoPE left out of other layers than every fourth"
        if self._config.get("use_sliding_window") and self._config.get("sliding_window"):
            return "sliding-window attention"
        return None

    def write(self, writer: GGUFWriter, tensors: dict[str, StoredTensor]) -> None:
        config = self._config
        writer.add_block_count(self._num_layers)
        writer.add_context_length(self._context_length())
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._num_heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or self._num_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._theta)
        if self._rope_type == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(self._rope["factor"]))
        self._write_sampling(writer)
        self._vocabulary.write(writer, tensors["token_embd.weight"].shape[0])

    def _write_sampling(self, writer: GGUFWriter) -> None:
        """Writes the sampling that the makers recommend, which requests get by default."""
        for name, add in {
            "temperature": writer.add_sampling_temp,
            "top_k": lambda value: writer.add_sampling_top_k(int(value)),
            "top_p": writer.add_sampling_top_p,
            "min_p": writer.add_sampling_min_p,
            "repetition_penalty": writer.add_sampling_penalty_repeat,
        }.items():
            value = self._generation.get(name)
            if isinstance(value, int | float) and abs(value) < 1 << 31:
                add(value)

    def _context_length(self) -> int:
        trained: int = self._config["max_position_embeddings"]
        if self._model_type == "mistral" and self._config["sliding_window"]:
            # llama.cpp runs Mistral with full attention, which is the same only inside the window.
            return min(trained, int(self._config["sliding_window"]))
        return trained

    def computed_tensors(self) -> dict[str, NDArray[np.float32]]:
        if self._rope_type != "llama3":
            return {}
        # Llama 3 slows the rotations that make few turns within its original context, keeps those
        # that make many, and blends in between. The tensor holds a divisor for each frequency.
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = self._rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = self._rope["low_freq_factor"], self._rope["high_freq_factor"]
        speeds = np.interp(turns, limits, (1 / self._rope["factor"], 1))
        return {"rope_freqs.weight": np.asarray(1 / speeds, np.float32)}

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        names = get_tensor_name_map(self._kind, self._num_layers)
        expected = ["token_embd", "output_norm", "output"] + [
            TENSOR_NAMES[part].format(bid=layer)
            for layer in range(self._num_layers)
            for part in _LAYER_TENSORS
        ]
        tensors = {}
        for tensor in stored:
            stem, _, suffix = tensor.name.rpartition(".")
            if suffix == "inv_freq":  # llama.cpp computes RoPE's frequencies itself
                continue
            if (name := names.get_name(stem)) not in expected:
                raise unknown_tensor(tensor.name)
            tensors[f"{name}.{suffix}"] = tensor
        if self._ties_embeddings:
            expected.remove("output")
            tensors.pop("output.weight", None)
        for name in expected:
            if f"{name}.weight" not in tensors:
                raise missing_tensor(name)
        return tensors

    def arranged(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if ".attn_q." in name or ".attn_k." in name:
            return _interleaved_for_rope(values, self._head_size)
        return values


def _interleaved_for_rope(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders each head's rows so that its two halves alternate.

    RoPE pairs dimension i of a head with i + size/2 in transformers, but with its neighbour in
    llama.cpp.
    """
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)
