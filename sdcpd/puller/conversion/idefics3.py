"""What a checkpoint of Idefics3's kind, such as SmolVLM, becomes: a model and its projector."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import (
    MODEL_ARCH,
    MODEL_ARCH_NAMES,
    MODEL_TENSOR,
    TENSOR_NAMES,
    GGUFType,
    GGUFWriter,
    VisionProjectorType,
    get_tensor_name_map,
)

from sdcpd.puller.conversion.checkpoint import StoredTensor, read_json
from sdcpd.puller.conversion.decoder import Decoder
from sdcpd.puller.conversion.recipe import (
    MAX_LAYERS,
    Recipe,
    cannot_convert,
    missing_tensor,
    unknown_tensor,
)

MODEL_TYPES = ("idefics3", "smolvlm")
_VISION_PREFIXES = ("model.vision_model.", "model.connector.")
# llama.cpp puts these around an image's tiles, and needs each to be one token.
_MARKERS = ("<fake_token_around_image>", "<global-img>")
# A nested configuration is often saved without the values that transformers assumes.
_TEXT_DEFAULTS = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
# llama.cpp takes each of these steps with every image, and transformers does unless told not to.
_IMAGE_STEPS = ("do_resize", "do_image_splitting", "do_rescale", "do_normalize")
_LAYER_TENSORS = (
    MODEL_TENSOR.V_ENC_INPUT_NORM,
    MODEL_TENSOR.V_ENC_ATTN_Q,
    MODEL_TENSOR.V_ENC_ATTN_K,
    MODEL_TENSOR.V_ENC_ATTN_V,
    MODEL_TENSOR.V_ENC_ATTN_O,
    MODEL_TENSOR.V_ENC_POST_ATTN_NORM,
    MODEL_TENSOR.V_ENC_FFN_UP,
    MODEL_TENSOR.V_ENC_FFN_DOWN,
)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    outer = {name: config.get(name) for name in ("tie_word_embeddings", "quantization_config")}
    text: dict[str, Any] = _TEXT_DEFAULTS | config["text_config"] | outer
    return text


class Idefics3Text(Decoder):
    """The Recipe for the language model."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        # The processor renders a chat with images, and its template may not be the tokenizer's.
        processor = read_json(folder / "chat_template.json", required=False)
        super().__init__(folder, _text_config(config), processor.get("chat_template"))

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        own = {
            tensor.name.replace("model.text_model.", "model."): tensor
            for tensor in stored
            if not tensor.name.startswith(_VISION_PREFIXES)
        }
        named = super().named(replace(tensor, name=name) for name, tensor in own.items())
        return {name: own[renamed.name] for name, renamed in named.items()}


class Idefics3Projector(Recipe):
    """The Recipe for the SigLIP encoder and the layer that turns its patches into the model's rows.

    It refuses a model as `Decoder` does.
    """

    architecture = MODEL_ARCH_NAMES[MODEL_ARCH.MMPROJ]

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._vision = _VISION_DEFAULTS | config["vision_config"]
        self._row_width: int = _text_config(config)["hidden_size"]
        self._scale_factor: int = config.get("scale_factor", 2)
        # Since its version 5, transformers saves these settings inside the processor's.
        processor = read_json(folder / "processor_config.json", required=False)
        self._images = processor.get("image_processor") or read_json(
            folder / "preprocessor_config.json"
        )
        added = read_json(folder / "tokenizer.json").get("added_tokens", [])
        if feature := self._unsupported_feature({token["content"] for token in added}):
            raise cannot_convert(feature)

    def _unsupported_feature(self, added_tokens: set[str]) -> str | None:
        vision = self._vision
        if lacking := set(_MARKERS) - added_tokens:
            return f"no token of its own for {min(lacking)}"
        if vision["num_hidden_layers"] not in range(1, MAX_LAYERS + 1):
            return f"{vision['num_hidden_layers']!r} layers for images"
        if vision["hidden_act"] != "gelu_pytorch_tanh":
            return f"the activation {vision['hidden_act']} for images"
        if vision["num_channels"] != 3:
            return "images that are not RGB"
        if skipped := [step for step in _IMAGE_STEPS if self._images.get(step) is False]:
            return f"{skipped[0]} turned off for images"
        if not math.isclose(self._images.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
            return "a rescale_factor for images other than 1/255"
        if self._images["max_image_size"]["longest_edge"] != vision["image_size"]:
            return "tiles of another size than its encoder's"
        if vision["image_size"] // vision["patch_size"] % self._scale_factor:
            return "a scale factor that does not divide its grid of patches"
        return None

    def write(self, writer: GGUFWriter, tensors: dict[str, StoredTensor]) -> None:
        vision, images = self._vision, self._images
        writer.add_type(GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(self._row_width)
        writer.add_vision_projector_scale_factor(self._scale_factor)
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision["intermediate_size"])
        writer.add_vision_block_count(vision["num_hidden_layers"])
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(float(vision["layer_norm_eps"]))
        writer.add_vision_use_gelu(True)
        writer.add_vision_preproc_image_size(images["size"]["longest_edge"])
        writer.add_vision_image_mean([float(value) for value in images["image_mean"]])
        writer.add_vision_image_std([float(value) for value in images["image_std"]])

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        num_layers = self._vision["num_hidden_layers"]
        names = get_tensor_name_map(MODEL_ARCH.MMPROJ, num_layers)
        with_biases = ["v.patch_embd", "v.post_ln"] + [
            TENSOR_NAMES[part].format(bid=layer)
            for layer in range(num_layers)
            for part in _LAYER_TENSORS
        ]
        expected = ["v.position_embd.weight", "mm.model.fc.weight"] + [
            f"{name}.{suffix}" for name in with_biases for suffix in ("weight", "bias")
        ]
        tensors = {}
        for tensor in stored:
            if tensor.name.startswith(_VISION_PREFIXES):
                if (name := names.get_name(tensor.name, (".weight", ".bias"))) not in expected:
                    raise unknown_tensor(tensor.name)
                tensors[name] = tensor
        for name in expected:
            if name not in tensors:
                raise missing_tensor(name)
        return tensors
