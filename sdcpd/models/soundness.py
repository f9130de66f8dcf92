"""Tells whether files hold a whole model or projector, without reading the weights through."""

from collections.abc import Sequence
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.gguf_header import GgufHeader, read_header

# A norm's weights lie in a hole if they are zero, and so are this many bytes on either side.
HOLE_MARGIN_BYTES = 4096
MAX_NORM_BYTES = 1 << 20
PROJECTOR_ARCHITECTURE = "clip"


def read_model_headers(parts: Sequence[Path], with_vocabulary: bool = True) -> list[GgufHeader]:
    """Reads the header of each part. Raises UserError unless they make a whole language model."""
    headers = [read_header(part, with_vocabulary) for part in parts]
    metadata = headers[0].metadata
    if metadata.get("general.architecture") == PROJECTOR_ARCHITECTURE:
        raise UserError(
            f"{parts[0]} is a projector, which lets a model see, and is no model itself. Give the "
            "model's own GGUF file, which finds a projector that lies beside it."
        )
    context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    if not isinstance(context, int) or "tokenizer.ggml.tokens" not in metadata:
        raise UserError(
            f"{parts[0]} is not a language model (it may be an adapter). "
            "Give the model's own GGUF file."
        )
    for part, header in zip(parts, headers, strict=True):
        _check_for_holes(part, header)
    return headers


def read_projector_header(path: Path) -> GgufHeader:
    """Reads a projector's header. Raises UserError unless the file is a whole projector."""
    header = read_header(path)
    if header.metadata.get("general.architecture") != PROJECTOR_ARCHITECTURE:
        raise UserError(f"{path} is not a projector, although its name says so.")
    _check_for_holes(path, header)
    return header


def _check_for_holes(path: Path, header: GgufHeader) -> None:
    """Looks for the zeros that are left where a download set its file's size and then stopped.

    Zeros in a matrix prove nothing, since vocabularies are padded and merged models have layers
    that are switched off. But every layer has norms, and no model has one amid nothing but zeros.
    """
    norms = [t for t in header.tensors if t.name.endswith(("norm.weight", ".ln1.weight"))]
    try:
        with path.open("rb") as file:
            for norm in norms:
                file.seek(header.data_start + max(0, norm.offset - HOLE_MARGIN_BYTES))
                data = file.read(min(norm.num_bytes, MAX_NORM_BYTES) + 2 * HOLE_MARGIN_BYTES)
                if not data.strip(b"\0"):
                    raise UserError(
                        f"{path} is damaged: it holds only zeros around {norm.name}, as an "
                        "unfinished download does. Fetch it again."
                    )
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def is_sound_projector(path: Path | None) -> bool:
    try:
        return path is not None and bool(read_projector_header(path))
    except UserError:
        return False
