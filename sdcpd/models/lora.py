"""Reads a LoRA adapter's file, checks it against a model, and describes the two as one model.

For each matrix W that it changes, an adapter holds a pair of thin matrices A and B. The model then
computes W x + scale * B (A x). The width between the two is the pair's rank.
"""

import hashlib
import math
import os
from pathlib import Path

from gguf import GGMLQuantizationType
from msgspec.structs import replace

from sdcpd.errors import ConfigurationError, UserError
from sdcpd.models.digests import file_digest
from sdcpd.models.gguf_header import GgufHeader, TensorInfo, read_header
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.identity import Adapter, AdapterFile, ModelFile
from sdcpd.models.stamps import stamps_of
from sdcpd.protocol.codec import encode

A_SUFFIX, B_SUFFIX = ".lora_a", ".lora_b"
# Our kernels' copy of a matrix is filled up to a multiple of this, in both directions.
PACKED_MULTIPLE = 32
# A pair whose matrices both begin with this many zeros was never written.
HOLE_BYTES = 4096
_EMBEDDING = "token_embd.weight"
_NOT_FOR_WEIGHTS = {GGMLQuantizationType[name] for name in ("I8", "I16", "I32", "I64", "F64")}
_CONVERT = "llama.cpp's convert_lora_to_gguf.py makes a GGUF file of it."

# By the name of the model's matrix.
Pairs = dict[str, tuple[TensorInfo, TensorInfo]]


def with_adapter(model: ModelFile, setting: str, scale: float, digest_cache: Path) -> ModelFile:
    """Returns the model as the settings `lora` and `lora_scale` make it. It may hash the adapter.

    Raises ConfigurationError for an adapter that is unsound or is not this model's, at any scale.
    """
    if not setting:
        return model
    try:
        file = _identify(Path(os.path.expanduser(setting)).absolute(), model, digest_cache)
    except UserError as error:
        raise ConfigurationError(f"The `lora` of {model.name} cannot be used. {error}") from None
    if scale == 0:
        return model
    digest = hashlib.sha256(encode(["lora", model.digest, file.digest, float(scale)])).digest()
    return replace(model, digest=digest, adapter=Adapter(file, scale, model.digest))


def _identify(path: Path, model: ModelFile, digest_cache: Path) -> AdapterFile:
    if model.kind != "chat":
        raise UserError("Only a chat model takes an adapter. Merge it into this one's weights.")
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder. If it holds an adapter in safetensors, {_CONVERT}")
    if path.suffix.lower() == ".safetensors":
        raise UserError(f"{path} is in safetensors. Given the adapter's folder, {_CONVERT}")
    try:
        stamps = stamps_of([path])
        header = read_header(path, with_vocabulary=False)
        _check_settings(path, header)
        pairs = _pairs_in(path, header)
        _check_fit(path, header, pairs, model)
        _check_for_holes(path, header, pairs)
        digest = file_digest((path,), stamps, digest_cache)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return AdapterFile(
        name=path.name,
        path=str(path),
        digest=digest,
        stamps=stamps,
        packed_bytes=sum(_packed_bytes(matrix) for pair in pairs.values() for matrix in pair),
    )


def _check_settings(path: Path, header: GgufHeader) -> None:
    metadata = header.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise UserError(f"{path} is a GGUF file, but no LoRA adapter.")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise UserError(
            f"{path} is an activated LoRA, which must be off until certain tokens come. sdcpd "
            "applies an adapter to the whole text."
        )
    alpha = metadata.get("adapter.lora.alpha", 0.0)
    if not (isinstance(alpha, float) and math.isfinite(alpha)):
        raise UserError(f"{path} is damaged: its alpha must be a finite float.")


def _pairs_in(path: Path, header: GgufHeader) -> Pairs:
    """Lists the pairs. Beside them an adapter may hold only norms, which llama.cpp passes over."""
    tensors = {t.name: t for t in header.tensors if not t.name.endswith("_norm.weight")}
    pairs = {}
    for name, tensor in tensors.items():
        matrix = name.removesuffix(A_SUFFIX).removesuffix(B_SUFFIX)
        a, b = tensors.get(matrix + A_SUFFIX), tensors.get(matrix + B_SUFFIX)
        if not (a and b and tensor in (a, b)):
            raise UserError(f"{path} is damaged: {name} is not one of a pair of LoRA matrices.")
        if tensor.kind in _NOT_FOR_WEIGHTS or not tensor.num_bytes:
            raise UserError(f"{path} is damaged: {name} is empty, or holds no weights.")
        pairs[matrix] = a, b
    if not pairs:
        raise UserError(f"{path} changes none of a model's matrices.")
    return pairs


def _check_fit(path: Path, header: GgufHeader, pairs: Pairs, model: ModelFile) -> None:
    """Raises UserError unless every pair has the shape of a matrix of the model.

    llama.cpp compares only some of the sizes, and would read out of bounds for the others.
    """
    parts = [read_header(part, with_vocabulary=False) for part in part_paths(Path(model.path))]
    wanted, actual = (each.metadata.get("general.architecture") for each in (header, parts[0]))
    if wanted != actual:
        raise UserError(f"{path} is for the architecture {wanted!a}, and the model is {actual!a}.")
    shapes = {tensor.name: _shape_of(tensor) for part in parts for tensor in part.tensors}
    for name, (a, b) in pairs.items():
        if name not in shapes:
            raise UserError(f"{path} is for another model: this one has no {name}.")
        if (shape := _product_shape(name, a, b)) is None:
            raise UserError(f"{path} is damaged: its two matrices for {name} do not fit together.")
        if shape != shapes[name]:
            raise UserError(
                f"{path} is for a model of another size: it takes {name} to be {_show(shape)}, "
                f"and here that is {_show(shapes[name])}."
            )
    # llama.cpp would give the embedding's pair to the output too, and abort at its shapes.
    if _EMBEDDING in pairs and "output.weight" not in shapes:
        raise UserError(
            f"{path} changes the embedding, which this model also uses as its output matrix. "
            "llama.cpp cannot apply that. Merge the adapter into the model's weights."
        )


def _shape_of(tensor: TensorInfo) -> tuple[int, ...]:
    """Returns its inputs, outputs, experts and any further size, which a file omits if it is 1."""
    return (*tensor.shape, 1, 1, 1, 1)[: max(4, len(tensor.shape))]


def _show(shape: tuple[int, ...]) -> str:
    return " x ".join(str(size) for n, size in enumerate(shape) if n < 2 or size > 1)


def _product_shape(name: str, a: TensorInfo, b: TensorInfo) -> tuple[int, ...] | None:
    """Returns the shape of the matrix that a pair changes, or None if the two cannot be a pair."""
    (inputs, rank, *experts), (b_rank, outputs, *b_experts) = _shape_of(a), _shape_of(b)
    if name.endswith(_EMBEDDING):  # Like the embedding itself, its A has a row for each token.
        rank, inputs, outputs = inputs, outputs, rank
    return (inputs, outputs, *experts) if (rank, experts) == (b_rank, b_experts) else None


def _check_for_holes(path: Path, header: GgufHeader, pairs: Pairs) -> None:
    """Looks for the zeros of an unfinished download. Training begins with only A or B at zero."""
    with path.open("rb") as file:

        def is_blank(matrix: TensorInfo) -> bool:
            file.seek(header.data_start + matrix.offset)
            return not file.read(min(matrix.num_bytes, HOLE_BYTES)).strip(b"\0")

        for name, pair in pairs.items():
            if all(map(is_blank, pair)):
                raise UserError(
                    f"{path} is damaged: it holds only zeros for {name}, as an unfinished download "
                    "does. Fetch it again."
                )


def _packed_bytes(matrix: TensorInfo) -> int:
    inputs, outputs, *_ = _shape_of(matrix)
    padded = math.prod(size + -size % PACKED_MULTIPLE for size in (inputs, outputs))
    return matrix.num_bytes * padded // (inputs * outputs)
