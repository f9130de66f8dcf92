"""What a model keeps for each token and each sequence, worked out from its file's header."""

from collections.abc import Collection
from typing import Any

FLOAT16_BYTES = 2
FLOAT32_BYTES = 4
# A layer with a tensor whose name begins so is recurrent.
RECURRENT_TENSORS = ("ssm_", "shortconv.", "time_mix_")
# The architectures that have been tested with only their windows kept. Unless the file says
# otherwise, the last of every so many layers has no window. Gemma 4's files always say.
WINDOW_PERIODS = {"gemma3": 6, "gemma4": 1, "gpt-oss": 2}
WINDOW_PATTERN = "attention.sliding_window_pattern"


class Layers:
    """A model's layers, without any that only predict further tokens, which a target never runs."""

    def __init__(self, metadata: dict[str, Any], tensor_names: Collection[str]) -> None:
        self._metadata = metadata
        self._architecture = metadata["general.architecture"]
        self._count = self._setting("block_count") - self._setting("nextn_predict_layers")
        parts = (name.split(".", 2) for name in tensor_names if name.startswith("blk."))
        tensors = [(int(part[1]), part[2]) for part in parts if part[1].isdecimal() and part[2:]]
        self._recurrent = {layer for layer, name in tensors if name.startswith(RECURRENT_TENSORS)}
        self._attending = {layer for layer, name in tensors if name.startswith("attn_output.")}

    def _setting(self, key: str, default: int = 0, layer: int = 0) -> int:
        value = self._metadata.get(f"{self._architecture}.{key}", default)
        if isinstance(value, list):  # one for each layer
            value = value[layer] if layer < len(value) else default
        return int(value)

    def kv_bytes_per_token(self) -> int:
        return FLOAT16_BYTES * sum(map(self._kv_width, self._layers_with_kv()))

    def _layers_with_kv(self) -> list[int]:
        # The last layers of some models read an earlier one's KV.
        layers = range(self._count - self._setting("attention.shared_kv_layers"))
        return [layer for layer in layers if layer in self._attending or not self._recurrent]

    def has_any_window(self) -> bool:
        return self._setting("attention.sliding_window") > 0

    def window(self) -> int:
        """Returns the sliding window's length, or 0 unless we can keep layers to their window."""
        is_known = self._architecture in WINDOW_PERIODS
        return self._setting("attention.sliding_window") if is_known else 0

    def window_bytes_per_token(self) -> int:
        """Returns the part of `kv_bytes_per_token` that the windowed layers take."""
        layers = filter(self._has_window, self._layers_with_kv()) if self.window() else ()
        return FLOAT16_BYTES * sum(map(self._kv_width, layers))

    def _has_window(self, layer: int) -> bool:
        pattern = self._metadata.get(f"{self._architecture}.{WINDOW_PATTERN}")
        if isinstance(pattern, list):
            return bool(self._setting(WINDOW_PATTERN, 0, layer))
        period = self._setting(WINDOW_PATTERN, WINDOW_PERIODS.get(self._architecture, 1))
        return period == 0 or (layer + 1) % period > 0

    def head_kv_bytes_per_token(self) -> int:
        """Returns a token's KV bytes in the layer after the last, which is the MTP head if any."""
        return FLOAT16_BYTES * self._kv_width(self._count)

    def _kv_width(self, layer: int) -> int:
        num_heads = self._setting("attention.head_count", 0, layer)
        usual = self._setting("embedding_length") // max(num_heads, 1)
        is_windowed = self._has_window(layer)
        sizes = []
        for key in ("attention.key_length", "attention.value_length"):
            size = self._setting(key, usual)
            sizes.append(self._setting(f"{key}_swa", size) if is_windowed else size)
        if self._setting("attention.key_length_mla"):  # its values are a part of its keys
            sizes.pop()
        return self._setting("attention.head_count_kv", num_heads, layer) * sum(sizes)

    def state_bytes(self) -> int:
        """Returns the size of one sequence's recurrent state."""
        num_layers = sum(layer < self._count for layer in self._recurrent)
        return FLOAT32_BYTES * num_layers * self._state_floats()

    def _state_floats(self) -> int:
        setting = self._setting
        width = setting("embedding_length")
        if head_size := setting("wkv.head_size"):
            return width * (setting("token_shift_count", 2) + head_size)
        if length := setting("shortconv.l_cache"):
            return width * (length - 1)
        history = max(0, setting("ssm.conv_kernel", 4) - 1)
        if head_size := setting("kda.head_dim"):
            return setting("attention.head_count") * head_size * (3 * history + head_size)
        inner, size = setting("ssm.inner_size"), setting("ssm.state_size")
        return history * (inner + 2 * setting("ssm.group_count") * size) + inner * size
