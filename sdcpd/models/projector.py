"""What the header of a projector tells. That is the `mmproj` file by which a chat model sees."""

import math
from pathlib import Path
from typing import Any

from msgspec import Struct

from sdcpd.errors import UserError
from sdcpd.models.details import is_setting
from sdcpd.models.digests import file_digest
from sdcpd.models.gguf_header import GgufHeader
from sdcpd.models.soundness import read_projector_header
from sdcpd.models.stamps import FileStamp, remembered_until_changed, stamps_of

# These are by the projector's type, and follow llama.cpp's tools/mtmd/mtmd-model.cpp. For a type
# that scales an image to fit, they give the most rows and the patches along a row's side.
_SCALING = {
    "deepseek4v": (384, 1),
    "gemma4uv": (1120, 1),
    "gemma4v": (1120, 3),
    "glm4v": (4096, 2),
    "kimivl": (1024, 2),
    "lfm2": (256, 2),
    "pixtral": (1024, 1),
    "qwen2.5vl_merger": (4096, 2),
    "qwen2vl_merger": (4096, 2),
    "qwen3vl_merger": (4096, 2),
}
_GEMMA_3_MERGE = 4
# As mtmd_decode_use_non_causal has them. Gemma 4's E2B and E4B are told by their widths.
_NON_CAUSAL = ("deepseek4v", "gemma3", "gemma4uv", "gemma4v", "sensenova_u1")
_CAUSAL_GEMMA_4_WIDTHS = (1536, 2560)
# Older converters wrote no width, or that of CLIP's own projection. A last layer has the true one.
_LAST_LAYERS = {
    "adapter": ["adapter.linear.dense_4h_to_h.weight"],
    "ldp": ["mm.model.mb_block.1.block.2.1.bias"],
    "ldpv2": ["mm.model.peg.0.bias"],
    "mlp": ["mm.3.bias", "mm.2.weight"],
    "resampler": ["resampler.proj.weight"],
}


class ProjectorFacts(Struct, frozen=True, kw_only=True):
    # Such as "gemma3" or "idefics3".
    type: str
    # The `general.name` that its converter wrote, which is usually its model's.
    model_name: str
    # The width of the model that it was made for. Qwen3-VL's rows have one more part of that width
    # for each of its deepstack layers.
    text_width: int
    num_deepstack_layers: int
    is_causal: bool
    # The most rows of one tile by default, and the patches that make one row.
    tile_rows: int
    patches_per_row: int
    # Whether it scales an image into one tile, so that a limit on tokens replaces `tile_rows`.
    scales_to_fit: bool
    patch_size: int
    hidden_size: int
    feed_forward_size: int
    # The file's settings, for its description.
    metadata: dict[str, Any] = {}
    num_parameters: int = 0


class ProjectorFile(Struct, frozen=True):
    name: str
    path: str
    digest: bytes
    file_bytes: int
    # Taken before the file was read. While they hold, so does everything else here.
    stamps: tuple[FileStamp, ...]
    facts: ProjectorFacts


def identify_projector(path: Path, digest_cache: Path) -> ProjectorFile:
    """Reads a projector's facts, and hashes it as `identify` does a model. Raises UserError."""
    try:
        stamps = stamps_of([path])
        facts = read_facts(path)
        digest = file_digest((path,), stamps, digest_cache)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return ProjectorFile(path.stem, str(path), digest, stamps[0].size, stamps, facts)


@remembered_until_changed
def read_facts(path: Path) -> ProjectorFacts:
    """Returns a projector's facts. Raises UserError unless the file is whole, and is for images."""
    header = read_projector_header(path)
    if not header.metadata.get("clip.has_vision_encoder"):
        raise UserError(f"{path} has no encoder for images. sdcpd takes no audio.")
    try:
        return _facts_of(header)
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        raise UserError(f"{path} has a setting that makes no sense: {error}.") from None


def _facts_of(header: GgufHeader) -> ProjectorFacts:
    metadata = header.metadata
    kind = str(metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type"))
    shapes = {tensor.name: tensor.shape for tensor in header.tensors}
    last_layers = (shapes[name][-1] for name in _LAST_LAYERS.get(kind, ()) if name in shapes)
    width = next(last_layers, _number(metadata, "projection_dim"))
    is_small_gemma = kind == "gemma4v" and width in _CAUSAL_GEMMA_4_WIDTHS
    patch_size = _number(metadata, "patch_size")

    tile_rows, merge = _SCALING.get(kind, (0, _GEMMA_3_MERGE if kind == "gemma3" else 1))
    merge = _number(metadata, "projector.scale_factor", merge)
    merge = _number(metadata, "spatial_merge_size", merge)
    row_pixels = (patch_size * merge) ** 2
    tile_rows = _number(metadata, "image_max_pixels") // row_pixels or tile_rows
    fixed_rows = math.ceil(_number(metadata, "image_size") ** 2 / row_pixels)
    return ProjectorFacts(
        type=kind,
        model_name=str(metadata.get("general.name", "")),
        text_width=width,
        num_deepstack_layers=len({n.split(".")[2] for n in shapes if n.startswith("v.deepstack.")}),
        is_causal=kind not in _NON_CAUSAL or is_small_gemma,
        tile_rows=tile_rows or fixed_rows,
        # This type merges its patches before its first layer.
        patches_per_row=1 if kind == "gemma4uv" else merge**2,
        scales_to_fit=tile_rows > 0,
        patch_size=patch_size,
        hidden_size=_number(metadata, "embedding_length"),
        feed_forward_size=_number(metadata, "feed_forward_length"),
        metadata={key: value for key, value in metadata.items() if is_setting(key, value)},
        num_parameters=sum(map(math.prod, shapes.values())),
    )


def _number(metadata: dict[str, Any], key: str, default: int = 0) -> int:
    return int(metadata.get(f"clip.vision.{key}", default))
