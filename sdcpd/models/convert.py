"""Turns a Llama-architecture safetensors checkpoint into a GGUF file."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, LlamaFileType, RopeScalingType
from numpy.typing import NDArray

from sdcpd.engine.library import quantise
from sdcpd.errors import UserError
from sdcpd.models.checkpoint import StoredTensor, list_tensors, read_json, weight_files
from sdcpd.models.progress import progress
from sdcpd.models.vocabulary import Vocabulary

# Each with an upper bound on its size, as a share of the 16-bit weights.
QUANTISATIONS = {"F16": 1.0, "Q8_0": 0.55, "Q4_0": 0.4, "Q4_K_M": 0.45}
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_USE_GGUF = "Use a GGUF repository or file of this model instead."

_GLOBAL_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def space_needed(weight_bytes: int, quantisation: str) -> int:
    """For the F16 file and the quantised one, which exist together for a moment."""
    share = 1 if quantisation == "F16" else 1 + QUANTISATIONS[quantisation]
    return round(weight_bytes * share)


@contextlib.contextmanager
def _reading_settings() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"The model's settings lack or misstate {error}. {_USE_GGUF}") from None


class Converter:
    """Checks all it can from the settings alone, so that no weights are fetched in vain."""

    def __init__(self, folder: Path, quantisation: str) -> None:
        if quantisation not in QUANTISATIONS:
            raise UserError(
                f"Safetensors can be converted to {', '.join(QUANTISATIONS)}, not {quantisation}. "
                "Choose one of those, or use a GGUF repository."
            )
        self._folder, self._quantisation = folder, quantisation
        self._config = config = read_json(folder / "config.json")
        if config.get("model_type") != "llama":
            raise UserError(
                f"This model's architecture is {config.get('model_type')!r}; only 'llama' can be "
                f"converted from safetensors. {_USE_GGUF}"
            )
        with _reading_settings():
            self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
            self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
            self._theta = float(self._rope.get("rope_theta") or config.get("rope_theta", 10000))
            self._num_heads: int = config["num_attention_heads"]
            self._head_size: int = (
                config.get("head_dim") or config["hidden_size"] // self._num_heads
            )
            for feature, is_supported in {
                f"{self._rope_type} RoPE scaling": self._rope_type
                in ("default", "linear", "llama3"),
                "an activation other than SiLU": config.get("hidden_act", "silu") == "silu",
                "weights that are already quantised": not config.get("quantization_config"),
            }.items():
                if not is_supported:
                    raise UserError(f"A model with {feature} cannot be converted. {_USE_GGUF}")
            self._vocabulary = Vocabulary(folder, config)

    def convert(self, target: Path) -> None:
        if self._quantisation == "F16":
            return self._write_f16(target)
        f16 = target.with_suffix(".f16")
        try:
            self._write_f16(f16)
            with progress(f"Quantising to {self._quantisation}") as report:
                return quantise(f16, target, self._quantisation, report)
        finally:
            f16.unlink(missing_ok=True)

    def _write_f16(self, target: Path) -> None:
        tensors = self._tensors()
        with contextlib.closing(GGUFWriter(target, "llama")) as writer:
            with _reading_settings():
                self._write_settings(writer)
                self._vocabulary.write(writer, tensors["token_embd.weight"].shape[0])
                computed = (
                    {"rope_freqs.weight": self._rope_divisors()}
                    if self._rope_type == "llama3"
                    else {}
                )
            for name, values in computed.items():
                writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
            for name, tensor in tensors.items():
                dtype = _stored_type(tensor)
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

    def _tensors(self) -> dict[str, StoredTensor]:
        tensors = {}
        for file in weight_files([path.name for path in self._folder.iterdir()]):
            for name, tensor in list_tensors(self._folder / file).items():
                stem, _, kind = name.rpartition(".")
                layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", stem)
                if layer and layer[2] in _LAYER_NAMES:
                    tensors[f"blk.{layer[1]}.{_LAYER_NAMES[layer[2]]}.{kind}"] = tensor
                elif stem in _GLOBAL_NAMES:
                    tensors[f"{_GLOBAL_NAMES[stem]}.{kind}"] = tensor
                elif kind != "inv_freq":  # llama.cpp computes those itself
                    raise UserError(f"The tensor {name} is not part of a Llama model. {_USE_GGUF}")
        expected = ["token_embd", "output_norm"] + [
            f"blk.{layer}.{part}"
            for layer in range(self._config.get("num_hidden_layers", 0))
            for part in _LAYER_NAMES.values()
        ]
        if self._config.get("tie_word_embeddings"):
            tensors.pop("output.weight", None)
        else:
            expected.append("output")
        for name in expected:
            if f"{name}.weight" not in tensors:
                raise UserError(
                    f"The safetensors lack {name}; fetch every model*.safetensors file."
                )
        return tensors

    def _write_settings(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_file_type(LlamaFileType.MOSTLY_F16)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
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

    def _rope_divisors(self) -> NDArray[np.float32]:
        """Llama 3 slows rotations that are long beside its first context, and eases in between."""
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = self._rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        limits = self._rope["low_freq_factor"], self._rope["high_freq_factor"]
        speeds = np.interp(turns, limits, (1 / self._rope["factor"], 1))
        return np.asarray(1 / speeds, np.float32)

    def _converted(self, name: str, tensor: StoredTensor) -> NDArray[Any]:
        values = tensor.load()
        if ".attn_q." in name or ".attn_k." in name:
            # RoPE pairs dimension i of a head with i + size/2 in transformers, but with its
            # neighbour in llama.cpp.
            in_head = np.arange(self._head_size).reshape(2, -1).T.ravel()
            values = values[np.arange(len(values)).reshape(-1, self._head_size)[:, in_head].ravel()]
        with np.errstate(over="ignore"):
            converted = values.astype(_stored_type(tensor))
        if not np.isfinite(converted).all():
            raise UserError(f"The tensor {name} does not fit in 16-bit floats. {_USE_GGUF}")
        return converted


def _stored_type(tensor: StoredTensor) -> np.dtype[Any]:
    return np.dtype(np.float16 if len(tensor.shape) > 1 else np.float32)
