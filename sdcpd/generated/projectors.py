"""Generated projectors, which turn a picture into rows that a generated model reads.

Shapes are numpy's, outputs first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType, GGUFWriter

from sdcpd.generated.families import Description, Settings, Shapes, write_settings
from sdcpd.generated.weights import Values, write_weights

QWEN_BOUNDARIES = ("<|vision_start|>", "<|vision_end|>")


@dataclass(frozen=True)
class Tower:
    """The sizes of a vision transformer. A row stands for `merge` by `merge` patches."""

    layers: int = 2
    heads: int = 2
    head: int = 32
    inner: int = 96
    # In pixels.
    patch: int = 8
    merge: int = 2
    # In pixels, the side of a tile of fixed size, or of the grid of learned positions.
    side: int = 64

    @property
    def hidden(self) -> int:
        return self.heads * self.head

    @property
    def merged(self) -> int:
        return self.hidden * self.merge**2


# Given the model's hidden size.
ProjectorFamily = Callable[[Tower, int], Description]


def biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def tower_layer(t: Tower) -> Shapes:
    """A layer's tensors, but for those that make its queries, keys and values."""
    layer = biased("ln1", t.hidden) | biased("ln2", t.hidden)
    layer |= biased("attn_out", t.hidden, t.hidden)
    return layer | biased("ffn_up", t.inner, t.hidden) | biased("ffn_down", t.hidden, t.inner)


def tower_ends(t: Tower) -> Shapes:
    """The tensors before the first layer and after the last."""
    ends = biased("v.patch_embd", t.hidden, 3, t.patch, t.patch) | biased("v.post_ln", t.hidden)
    return ends | {"v.position_embd.weight": ((t.side // t.patch) ** 2, t.hidden)}


def qwen3vl_merger(t: Tower, width: int, deepstack_layers: int = 0) -> Description:
    """The projector of Qwen3-VL and of Qwen3.5. Each deepstack layer widens a row by `width`."""
    others = tower_ends(t) | {"v.patch_embd.weight.1": (t.hidden, 3, t.patch, t.patch)}
    others |= biased("mm.0", t.merged, t.merged) | biased("mm.2", width, t.merged)
    for n in range(deepstack_layers):
        others |= biased(f"v.deepstack.{n}.norm", t.merged)
        others |= biased(f"v.deepstack.{n}.fc1", t.merged, t.merged)
        others |= biased(f"v.deepstack.{n}.fc2", width, t.merged)
    settings: Settings = {"projector_type": "qwen3vl_merger", "vision.spatial_merge_size": t.merge}
    layer = tower_layer(t) | biased("attn_qkv", 3 * t.hidden, t.hidden)
    return settings, [layer] * t.layers, others


def write_projector(
    model_path: Path,
    family: ProjectorFamily,
    t: Tower,
    width: int,
    seed: int = 0,
    kind: GGMLQuantizationType = GGMLQuantizationType.F16,
) -> Path:
    """Writes a projector beside the model whose hidden size is `width`, and returns its path."""
    path = model_path.with_name(f"mmproj-{model_path.name}")
    writer = GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    own, layers, others = family(t, width)
    settings: Settings = {
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.block_count": t.layers,
        "vision.embedding_length": t.hidden,
        "vision.feed_forward_length": t.inner,
        "vision.projection_dim": width,
        "vision.attention.head_count": t.heads,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_size": t.side,
        "vision.patch_size": t.patch,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    write_settings(writer, settings | own)
    shapes = others | {
        f"v.blk.{n}.{name}": shape
        for n, layer in enumerate(layers)
        for name, shape in layer.items()
    }

    def kind_of(name: str) -> GGMLQuantizationType:
        return GGMLQuantizationType.F32 if "_embd" in name else kind

    write_weights(writer, shapes, seed, kind_of, _edit)
    return path


def _edit(name: str, values: Values) -> None:
    # A bias near one, or patches that drown their positions, would make all rows much alike.
    if name.endswith(".bias"):
        values -= 1
    elif name.startswith("v.patch_embd"):
        values /= (3 * values.shape[-1]) ** 0.5
    elif name.startswith("v.position_embd"):
        values *= 0.5 / values.std()
    elif "attn_q_norm" in name:  # Gemma 4 leaves it to this weight to scale the scores
        values /= len(values) ** 0.5
