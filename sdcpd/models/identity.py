"""What a model file is: its digests, its limits and its costs."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Container
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from gguf import PoolingType, TokenType
from msgspec import Struct
from msgspec.structs import replace

from sdcpd.errors import UserError
from sdcpd.models.details import Summary, summarise
from sdcpd.models.digests import file_digest
from sdcpd.models.gguf_header import TensorInfo
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.memory_needs import Layers
from sdcpd.models.soundness import read_model_headers
from sdcpd.models.stamps import FileStamp, stamps_of
from sdcpd.protocol.codec import encode

# Of these a pass reads only its tokens' rows.
LOOKED_UP_TENSORS = ("token_embd.weight", "per_layer_token_embd.weight")
# These cannot generate text, whatever else their files say or leave out.
ENCODER_ARCHITECTURES = (
    "bert",
    "eurobert",
    "gemma-embedding",
    "gemma-embedding2",
    "jina-bert-v2",
    "jina-bert-v3",
    "llama-embed",
    "modern-bert",
    "neo-bert",
    "nomic-bert",
    "nomic-bert-moe",
)
# Our converter's own key, since GGUF's context length must be that of the position table.
USUAL_CONTEXT_KEY = "sdcpd.usual_context_length"
# How the names of a layer's routed experts begin, as a regular expression.
EXPERT_TENSORS = r"ffn_\w+_(ch)?exps\."
MAX_REMEMBERED_OUTLINES = 1024
# Those whose head for multi-token prediction (MTP) has been tested against llama.cpp's drafts.
MTP_ARCHITECTURES = ("qwen35", "qwen35moe")
# Heads that are published with an architecture of their own. DSpark is a kind of DFlash.
_OTHER_HEADS = {
    "gemma4-assistant": "Gemma 4's assistant",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash head",
}
# What comes of a header whose values are of the wrong type or size.
_NONSENSE = (ValueError, TypeError, ArithmeticError, LookupError)

ModelKind = Literal["chat", "embedding", "reranker"]


class MtpHeadFacts(Struct, frozen=True):
    """An extra layer in a model's file, which guesses further tokens from its hidden rows."""

    layer: int
    num_bytes: int
    kv_bytes_per_token: int


class Outline(Struct, frozen=True):
    """The few facts about a model that a listing needs, which are quick to read."""

    kind: ModelKind
    trained_context: int
    # The length at which an encoder's makers cut texts, which may be less than it has room for.
    usual_context: int | None


class AdapterFile(Struct, frozen=True):
    """The file of a LoRA adapter."""

    name: str
    path: str
    digest: bytes
    stamps: tuple[FileStamp, ...]
    # The size of the copy of its matrices that our kernels make.
    packed_bytes: int


class Adapter(Struct, frozen=True):
    """A LoRA adapter as one model applies it."""

    file: AdapterFile
    scale: float
    # The digest of the model's own files.
    base_digest: bytes


class ModelFile(Struct, frozen=True):
    """The facts about one GGUF model, split or whole, that can be known without loading it."""

    name: str
    path: str
    # The SHA-256 of its files. With an adapter, it covers that and its scale too, so whatever goes
    # by digests takes a model and its adapted self for two models.
    digest: bytes
    tokenizer_digest: bytes
    trained_context: int
    num_layers: int
    file_bytes: int
    kv_bytes_per_token: int
    # One for each part, taken before it was read. While they hold, so does everything else here.
    stamps: tuple[FileStamp, ...] = ()
    # With LongRoPE, the longest context that still gets the short rotation factors.
    short_rope_context: int | None = None
    vocabulary_size: int = 0
    # The weights that a pass of one token reads, which leaves out the experts that it does not use.
    pass_bytes: int = 0
    # Of the file's bytes, those of tables that are only looked up, and so need not be in memory.
    table_bytes: int = 0
    # The recurrent state of one sequence, if the model has any.
    state_bytes: int = 0
    kind: ModelKind = "chat"
    usual_context: int | None = None
    # What one token holds in a layer at once, which sizes an encoder's memory for a pass.
    hidden_size: int = 0
    feed_forward_size: int = 0
    mtp_head: MtpHeadFacts | None = None
    # Whether these facts are about that head alone: as a drafter runs it, or in a file of its own.
    is_head: bool = False
    # The sliding window, and the part of `kv_bytes_per_token` that is needed only within it.
    window: int = 0
    window_bytes_per_token: int = 0
    # Whether any layer has a sliding window, even one that we cannot keep alone.
    has_any_window: bool = False
    # The weights of each layer, and the part of them that its experts take.
    layer_bytes: tuple[int, ...] = ()
    expert_bytes: tuple[int, ...] = ()
    summary: Summary = Summary()
    adapter: Adapter | None = None

    @property
    def base(self) -> "ModelFile":
        """The model without its adapter."""
        adapter = self.adapter
        return replace(self, digest=adapter.base_digest, adapter=None) if adapter else self

    @property
    def outline(self) -> Outline:
        return Outline(self.kind, self.trained_context, self.usual_context)


def identify(path: Path, name: str, digest_cache: Path) -> ModelFile:
    """Reads the facts about a model from its files, or raises UserError.

    It hashes them, which takes seconds, unless the folder `digest_cache` has their digest.
    """
    try:
        return _identify(part_paths(path), name, digest_cache)
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    except _NONSENSE as error:
        raise UserError(f"{path} has a setting that makes no sense: {error}.") from None


def _identify(parts: tuple[Path, ...], name: str, digest_cache: Path) -> ModelFile:
    stamps = stamps_of(parts)
    headers = read_model_headers(parts)
    metadata = headers[0].metadata
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    outline = _outline(metadata, tensors)
    context = outline.trained_context
    short_rope_context = None
    if "rope_factors_long.weight" in tensors:
        short_rope_context = _number(metadata, "rope.scaling.original_context_length", context)
    layers = Layers(metadata, tensors)
    mtp_head = _mtp_head(metadata, tensors, layers)
    if (head := _describe_head(metadata, tensors)) and not mtp_head:
        raise UserError(
            f"{parts[0]} is {head}, which only drafts for another model. Of such heads, sdcpd can "
            "run only the MTP heads of Qwen3.5 and 3.6."
        )
    return ModelFile(
        name=name,
        path=str(parts[0]),
        digest=file_digest(parts, stamps, digest_cache),
        tokenizer_digest=_tokenizer_digest(metadata),
        trained_context=context,
        num_layers=_number(metadata, "block_count", 0),
        file_bytes=sum(stamp.size for stamp in stamps),
        kv_bytes_per_token=layers.kv_bytes_per_token(),
        stamps=stamps,
        short_rope_context=short_rope_context,
        vocabulary_size=len(metadata["tokenizer.ggml.tokens"]),
        pass_bytes=_pass_bytes(metadata, tensors),
        table_bytes=_table_bytes(tensors),
        state_bytes=layers.state_bytes(),
        kind=outline.kind,
        usual_context=outline.usual_context,
        hidden_size=_number(metadata, "embedding_length", 0),
        feed_forward_size=_number(metadata, "feed_forward_length", 0),
        mtp_head=mtp_head,
        is_head=head is not None,
        window=layers.window(),
        window_bytes_per_token=layers.window_bytes_per_token(),
        has_any_window=layers.has_any_window(),
        layer_bytes=_bytes_by_layer(tensors, ""),
        expert_bytes=_bytes_by_layer(tensors, EXPERT_TENSORS),
        summary=summarise(headers),
    )


def read_outline(path: Path) -> Outline | None:
    """Returns a model's outline, or None for unsound files or a draft head. It hashes nothing."""
    outline = _look_at(path)
    return None if outline == "head" else outline


def is_draft_head(path: Path) -> bool:
    """Says whether a file holds only a draft head of any kind, whatever its name."""
    return _look_at(path) == "head"


def is_sound(path: Path) -> bool:
    """Says whether the files hold a whole model, or a whole draft head."""
    return _look_at(path) is not None


def _look_at(path: Path) -> Outline | Literal["head"] | None:
    """Returns a model's outline, "head" for a draft head, or None for unsound files."""
    parts = part_paths(path)
    try:
        return _read_outline(parts, stamps_of(parts))
    except OSError:
        return None


@lru_cache(MAX_REMEMBERED_OUTLINES)
def _read_outline(
    parts: tuple[Path, ...], stamps: tuple[FileStamp, ...]
) -> Outline | Literal["head"] | None:
    """Reads the headers. `stamps` is there for the cache, so that a changed file is read again."""
    try:
        headers = read_model_headers(parts, with_vocabulary=False)
    except UserError:
        return None
    metadata, names = headers[0].metadata, {t.name for header in headers for t in header.tensors}
    return "head" if _describe_head(metadata, names) else _outline(metadata, names)


def _describe_head(metadata: dict[str, Any], tensor_names: Collection[str]) -> str | None:
    """Says what kind of draft head a file is, or returns None if it is a model.

    An MTP head's file has the settings and the vocabulary of its model, but not its layers.
    """
    architecture = str(metadata.get("general.architecture"))
    if architecture in _OTHER_HEADS:
        return _OTHER_HEADS[architecture]
    has_head = any(".nextn." in name for name in tensor_names)
    has_layers = any(name.startswith("blk.0.") for name in tensor_names)
    return f"an MTP head of {architecture!a}" if has_head and not has_layers else None


def _outline(metadata: dict[str, Any], tensor_names: Container[str]) -> Outline:
    usual_context = metadata.get(USUAL_CONTEXT_KEY)
    return Outline(
        _kind(metadata, tensor_names),
        _number(metadata, "context_length", 0),
        usual_context if isinstance(usual_context, int) else None,
    )


def _kind(metadata: dict[str, Any], tensor_names: Container[str]) -> ModelKind:
    architecture = metadata.get("general.architecture")
    pooling = metadata.get(f"{architecture}.pooling_type")
    if pooling == PoolingType.RANK:
        return "reranker"
    if architecture not in ENCODER_ARCHITECTURES:
        return "embedding" if pooling else "chat"
    # The first layer of a head is the whole head in some rerankers, and unused in an embedder.
    has_head = "cls.output.weight" in tensor_names or ("cls.weight" in tensor_names and not pooling)
    return "reranker" if has_head else "embedding"


def _mtp_head(
    metadata: dict[str, Any], tensors: dict[str, TensorInfo], layers: Layers
) -> MtpHeadFacts | None:
    layer = _number(metadata, "block_count", 0) - 1
    # Some files announce a head, but were written without its tensors.
    if (
        metadata["general.architecture"] not in MTP_ARCHITECTURES
        or _number(metadata, "nextn_predict_layers", 0) != 1
        or f"blk.{layer}.nextn.eh_proj.weight" not in tensors
    ):
        return None
    own = (tensor for name, tensor in tensors.items() if name.startswith(f"blk.{layer}."))
    return MtpHeadFacts(layer, sum(t.num_bytes for t in own), layers.head_kv_bytes_per_token())


def _bytes_by_layer(tensors: dict[str, TensorInfo], pattern: str) -> tuple[int, ...]:
    """Sums each layer's tensors whose names, after the layer's number, begin with `pattern`."""
    sizes: Counter[int] = Counter()
    for name, tensor in tensors.items():
        if match := re.match(rf"blk\.(\d{{1,4}})\.{pattern}", name):
            sizes[int(match[1])] += tensor.num_bytes
    return tuple(sizes[layer] for layer in range(max(sizes, default=-1) + 1))


def _table_bytes(tensors: dict[str, TensorInfo]) -> int:
    # Without an output matrix, the embedding serves as that too.
    names = LOOKED_UP_TENSORS if "output.weight" in tensors else LOOKED_UP_TENSORS[1:]
    return sum(tensors[name].num_bytes for name in names if name in tensors)


def _pass_bytes(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> int:
    matrix_bytes = sum(tensor.num_bytes for tensor in tensors.values() if len(tensor.shape) == 2)
    expert_bytes = sum(tensor.num_bytes for tensor in tensors.values() if len(tensor.shape) > 2)
    num_experts = max(1, _number(metadata, "expert_count", 1))
    num_used = _number(metadata, "expert_used_count", num_experts)
    return matrix_bytes - _table_bytes(tensors) + expert_bytes * num_used // num_experts


def _tokenizer_digest(metadata: dict[str, Any]) -> bytes:
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = metadata.get("tokenizer.ggml.token_type", [])
    length = len(tokens)
    # Sizes of one family often pad the same vocabulary to different widths.
    while 0 < length <= len(kinds) and (
        kinds[length - 1] == TokenType.UNUSED or re.fullmatch(r"\[PAD\d+]", tokens[length - 1])
    ):
        length -= 1
    kind, splitter, merges = (
        metadata.get(f"tokenizer.ggml.{k}") for k in ("model", "pre", "merges")
    )
    return hashlib.sha256(encode([kind, splitter or "", tokens[:length], merges or []])).digest()


def _number(metadata: dict[str, Any], key: str, default: int) -> int:
    value = metadata.get(f"{metadata['general.architecture']}.{key}", default)
    # Some models give a list with a value for each layer.
    return int(max(value) if isinstance(value, list) else value)
