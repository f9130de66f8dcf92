"""Which checkpoints can be converted, and what their config.json becomes in a GGUF file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from sdcpd.errors import UserError

USE_GGUF = "Use a GGUF repository or file of this model instead."
MAX_LAYERS = 512  # llama.cpp's own limit
# llama.cpp leaves RoPE out of every fourth layer of SmolLM3, and a file cannot say otherwise.
_SMOLLM3_NO_ROPE_INTERVAL = 4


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


def cannot_convert(feature: str) -> UserError:
    return UserError(f"A model with {feature} cannot be converted. {USE_GGUF}")


class Architecture:
    """The shape of one model. It exists only if llama.cpp would compute what transformers does.

    Raises UserError for a model that it would not, and KeyError, TypeError or the like for
    settings that are missing or malformed.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._model_type = str(config.get("model_type"))
        if (family := _FAMILIES.get(self._model_type)) is None:
            raise UserError(
                f"This model's architecture is {self._model_type!r}; only {', '.join(_FAMILIES)} "
                f"and bert can be converted from safetensors. {USE_GGUF}"
            )
        config = family.defaults | config
        self._config = config
        self.kind = family.gguf_architecture
        self.name = MODEL_ARCH_NAMES[self.kind]
        self.num_layers: int = config["num_hidden_layers"]
        self._num_heads: int = config["num_attention_heads"]
        self.head_size: int = config.get("head_dim") or config["hidden_size"] // self._num_heads
        self.ties_embeddings = bool(config.get("tie_word_embeddings"))
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
        self._theta = float(self._rope.get("rope_theta") or config.get("rope_theta", 10000))
        if feature := self._unsupported_feature(family):
            raise cannot_convert(feature)

    def _unsupported_feature(self, family: _Family) -> str | None:
        if self.num_layers not in range(1, MAX_LAYERS + 1):
            return f"{self.num_layers!r} layers"
        if self._rope_type not in family.rope_types:
            return f"{self._rope_type} RoPE scaling"
        if self._config.get("hidden_act", "silu") != "silu":
            return "an activation other than SiLU"
        if self._config.get("quantization_config"):
            return "weights that are already quantised"
        if self.kind == MODEL_ARCH.SMOLLM3:
            return self._unsupported_in_smollm3()
        return None

    def _unsupported_in_smollm3(self) -> str | None:
        def rope_by_layer(interval: int) -> list[bool]:
            return [number % interval != 0 for number in range(1, self.num_layers + 1)]

        # In spite of its name, `no_rope_layers` holds a 1 for each layer that does use RoPE.
        uses_rope = self._config.get("no_rope_layers") or rope_by_layer(
            self._config.get("no_rope_layer_interval", _SMOLLM3_NO_ROPE_INTERVAL)
        )
        if uses_rope[: self.num_layers] != rope_by_layer(_SMOLLM3_NO_ROPE_INTERVAL):
            return "RoPE left out of other layers than every fourth"
        if self._config.get("use_sliding_window") and self._config.get("sliding_window"):
            return "sliding-window attention"
        return None

    def write(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_block_count(self.num_layers)
        writer.add_context_length(self._context_length())
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._num_heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or self._num_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self._theta)
        if self._rope_type == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(self._rope["factor"]))

    def _context_length(self) -> int:
        trained: int = self._config["max_position_embeddings"]
        if self._model_type == "mistral" and self._config["sliding_window"]:
            # llama.cpp runs Mistral with full attention, which is the same only inside the window.
            return min(trained, int(self._config["sliding_window"]))
        return trained

    def computed_tensors(self) -> dict[str, NDArray[np.float32]]:
        """Returns the tensors that llama.cpp needs and a checkpoint lacks, by their GGUF names."""
        if self._rope_type != "llama3":
            return {}
        # Llama 3 slows the rotations that make few turns within its original context, keeps those
        # that make many, and blends in between. The tensor holds a divisor for each frequency.
        frequencies = self._theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self._rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = self._rope["low_freq_factor"], self._rope["high_freq_factor"]
        speeds = np.interp(turns, limits, (1 / self._rope["factor"], 1))
        return {"rope_freqs.weight": np.asarray(1 / speeds, np.float32)}
