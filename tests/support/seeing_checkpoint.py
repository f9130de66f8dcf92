"""Writes a small Idefics3 checkpoint with random weights, and computes its image rows in numpy."""

import json

import ml_dtypes  # noqa: F401
import numpy as np
from safetensors.numpy import load_file

from tests.support.tiny_checkpoint import tokenizer_definition, write_checkpoint, write_safetensors

# The feed-forward size is no multiple of 32, as that of the larger SigLIP encoders is not.
VISION = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SCALE_FACTOR = 2
MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.2, 0.25]
PROCESSORS_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
IMAGE_MARKERS = ["<fake_token_around_image>", "<global-img>", "\n\n"]
VISION_FILE = "model-vision.safetensors"


def write_text_checkpoint(folder):
    """Writes the language model alone, as a checkpoint of Llama's kind."""
    return write_checkpoint(folder, padding=len(IMAGE_MARKERS))


def write_seeing_checkpoint(folder, markers=IMAGE_MARKERS, **vision_changes):
    text = json.loads((write_text_checkpoint(folder) / "config.json").read_text())
    tokenizer = tokenizer_definition()
    tokenizer["added_tokens"] += [
        {"id": token, "content": marker, "special": marker.startswith("<")}
        for token, marker in enumerate(markers, len(tokenizer["model"]["vocab"]))
    ]
    for path in folder.glob("*.safetensors"):
        renamed = {n.replace("model.", "model.text_model."): v for n, v in load_file(path).items()}
        write_safetensors(path, renamed)
    write_safetensors(folder / VISION_FILE, _vision_weights(text["hidden_size"]))
    size = {"longest_edge": VISION["image_size"]}
    for name, content in {
        "config.json": {
            "model_type": "idefics3",
            "scale_factor": SCALE_FACTOR,
            "text_config": text,
            "vision_config": VISION | vision_changes,
        },
        "preprocessor_config.json": {
            "image_mean": MEAN,
            "image_std": STD,
            "max_image_size": size,
            "size": size,
        },
        "tokenizer.json": tokenizer,
        "chat_template.json": {"chat_template": PROCESSORS_TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _vision_weights(row_width):
    width, inner, patch = (VISION[k] for k in ("hidden_size", "intermediate_size", "patch_size"))
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,)}
    layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    shapes = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)}
    for number in range(VISION["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{number}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(1)

    def weights(*shape):
        values = random.standard_normal(shape)
        return 1 + values / 10 if len(shape) == 1 else values / np.sqrt(np.prod(shape[1:]))

    tensors = {}
    for name, shape in shapes.items():
        tensors[f"model.vision_model.{name}.weight"] = weights(*shape)
        tensors[f"model.vision_model.{name}.bias"] = random.standard_normal(shape[0]) / 4
    positions = random.standard_normal(((VISION["image_size"] // patch) ** 2, width))
    return tensors | {
        "model.vision_model.embeddings.position_embedding.weight": positions,
        "model.connector.modality_projection.proj.weight": weights(
            row_width, width * SCALE_FACTOR**2
        ),
    }


def plain_rows(folder, pixels):
    """Returns the rows for one tile of RGB bytes, in doubles."""
    tensors = {
        name.removeprefix("model.vision_model."): values.astype(np.float64)
        for name, values in load_file(folder / VISION_FILE).items()
    }

    def linear(x, name):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    patch, heads = VISION["patch_size"], VISION["num_attention_heads"]
    side = VISION["image_size"] // patch
    grid = ((pixels / 255 - MEAN) / STD).reshape(side, patch, side, patch, 3)
    x = linear(grid.transpose(0, 2, 4, 1, 3).reshape(side**2, -1), "embeddings.patch_embedding")
    x += tensors["embeddings.position_embedding.weight"]
    for number in range(VISION["num_hidden_layers"]):
        layer = f"encoder.layers.{number}"
        normed = norm(x, f"{layer}.layer_norm1")
        q, k, v = (
            linear(normed, f"{layer}.self_attn.{name}_proj").reshape(len(x), heads, -1)
            for name in "qkv"
        )
        shares = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1]))
        mixed = np.einsum("hij,jhd->ihd", shares / shares.sum(-1, keepdims=True), v)
        x += linear(mixed.reshape(x.shape), f"{layer}.self_attn.out_proj")
        up = linear(norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
        gelu = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        x += linear(gelu, f"{layer}.mlp.fc2")
    fewer = side // SCALE_FACTOR
    blocks = norm(x, "post_layernorm").reshape(fewer, SCALE_FACTOR, fewer, SCALE_FACTOR, -1)
    merged = blocks.swapaxes(1, 2).reshape(fewer**2, -1)
    return merged @ tensors["model.connector.modality_projection.proj.weight"].T
