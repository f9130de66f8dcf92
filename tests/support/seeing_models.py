"""Writes small models that see, each with its projector beside it.

With the default tower a row stands for 16 by 16 pixels, and a picture becomes:

- idefics3: up to 2 by 2 tiles and an overview, each of 16 rows, with tokens between them;
- gemma3: one tile of 64 rows, whatever its size;
- the Qwens: one tile that follows its size, of 8 rows or more (96 by 64 gives 24);
- gemma4: the same, of 70 rows or more unless the most tokens for an image are set lower.
"""

import base64
from dataclasses import dataclass, field
from functools import partial

from gguf import GGMLQuantizationType

from sdcpd.generated.families import norms
from sdcpd.generated.pictures import picture
from sdcpd.generated.projectors import (
    QWEN_BOUNDARIES,
    ProjectorFamily,
    Tower,
    biased,
    qwen3vl_merger,
    tower_ends,
    tower_layer,
    write_projector,
)
from sdcpd.generated.vocabulary import byte_spellings
from tests.support.families import DEEPSTACK_LAYERS
from tests.support.tiny_gguf import HEAD, HIDDEN, write_gguf

__all__ = ["SEEING_FAMILIES", "Tower", "image_part", "picture", "write_seeing_model"]

TILES_ACROSS = 2


def siglip_layers(t):
    layer = tower_layer(t)
    for part in "qkv":
        layer |= biased(f"attn_{part}", t.hidden, t.hidden)
    return [layer] * t.layers


def idefics3(t, width):
    settings = {
        "projector_type": "idefics3",
        "vision.projector.scale_factor": t.merge,
        "vision.preproc_image_size": TILES_ACROSS * t.side,
    }
    return settings, siglip_layers(t), tower_ends(t) | {"mm.model.fc.weight": (width, t.merged)}


def gemma3(t, width):
    settings = {"projector_type": "gemma3", "vision.projector.scale_factor": t.merge}
    others = tower_ends(t) | norms(t.hidden, "mm.soft_emb_norm")
    return settings, siglip_layers(t), others | {"mm.input_projection.weight": (t.hidden, width)}


def gemma4v(t, width):
    settings = {
        "projector_type": "gemma4v",
        "vision.projector.scale_factor": t.merge,
        "vision.image_mean": [0.0] * 3,
        "vision.image_std": [1.0] * 3,
    }
    layer = norms(t.hidden, "ln1", "ln2", "attn_post_norm", "ffn_post_norm")
    layer |= norms(t.head, "attn_q_norm", "attn_k_norm")
    layer |= {f"attn_{part}.weight": (t.hidden, t.hidden) for part in ("q", "k", "v", "out")}
    layer |= {f"ffn_{part}.weight": (t.inner, t.hidden) for part in ("gate", "up")}
    layer |= {"ffn_down.weight": (t.hidden, t.inner)}
    others = {
        "v.patch_embd.weight": (t.hidden, 3, t.patch, t.patch),
        # A table for each axis, which holds mtmd's most rows of an image in one line.
        "v.position_embd.weight": (2, 1120 * t.merge, t.hidden),
        "mm.input_projection.weight": (width, t.hidden),
    }
    return settings, [layer] * t.layers, others


def pixtral(t, width):
    layer = norms(t.hidden, "ln1", "ln2")
    layer |= {f"attn_{part}.weight": (t.hidden, t.hidden) for part in ("q", "k", "v", "out")}
    layer |= {f"ffn_{part}.weight": (t.inner, t.hidden) for part in ("gate", "up")}
    layer |= {"ffn_down.weight": (t.hidden, t.inner)}
    others = {
        "v.patch_embd.weight": (t.hidden, 3, t.patch, t.patch),
        "v.token_embd.img_break": (width,),
        "mm.1.weight": (width, t.hidden),
        "mm.2.weight": (width, width),
    }
    return {"projector_type": "pixtral"}, [layer] * t.layers, others


@dataclass(frozen=True)
class SeeingFamily:
    architecture: str
    projector: ProjectorFamily
    boundaries: tuple[str, ...]
    tower: Tower = field(default_factory=Tower)


IDEFICS_BOUNDARIES = (
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{y + 1}_col_{x + 1}>" for y in range(TILES_ACROSS) for x in range(TILES_ACROSS)),
)
SEEING_FAMILIES = {
    "idefics3": SeeingFamily("llama", idefics3, IDEFICS_BOUNDARIES),
    "qwen3vl": SeeingFamily(
        "qwen3vl", partial(qwen3vl_merger, deepstack_layers=DEEPSTACK_LAYERS), QWEN_BOUNDARIES
    ),
    "qwen35": SeeingFamily("qwen35", qwen3vl_merger, QWEN_BOUNDARIES),
    "qwen35 mtp": SeeingFamily("qwen35 mtp", qwen3vl_merger, QWEN_BOUNDARIES),
    "gemma3": SeeingFamily(
        "gemma3", gemma3, ("<start_of_image>", "<end_of_image>"), Tower(side=128)
    ),
    "gemma4": SeeingFamily("gemma4", gemma4v, ("<|image>", "<image|>")),
}
# Only its projector is tested.
PIXTRAL = SeeingFamily(
    "llama", pixtral, ("[IMG_END]",), Tower(layers=2, heads=4, head=64, inner=256)
)


def write_seeing_model(
    folder, family, tower=None, projector_kind=GGMLQuantizationType.F16, projector_seed=0, **options
):
    """Returns the paths of the model and its projector. The `options` are `write_gguf`'s.

    Give each pair a folder of its own, since a model takes the projector that lies beside it.
    """
    seeing = PIXTRAL if family == "pixtral" else SEEING_FAMILIES[family]

    def temper(name, values):
        # Gemma 4 does not scale its scores, so each head would read one row and no other.
        if family == "gemma4" and "attn_q_norm" in name:
            values *= 2 / HEAD**0.5

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{family.replace(' ', '-')}.gguf"
    controls = (*seeing.boundaries, *options.pop("controls", ()))
    # mtmd looks for a token of two line breaks to put before an overview.
    options = {"runs": byte_spellings()[ord("\n")], "damage": temper} | options
    write_gguf(path, seeing.architecture, controls=controls, **options)
    tower = tower or seeing.tower
    return path, write_projector(
        path, seeing.projector, tower, HIDDEN, projector_seed, projector_kind
    )


def image_part(png):
    """Returns the picture as a part of a message of Chat Completions."""
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
