"""Tells whether files hold a whole language model, without reading the weights through."""

from collections.abc import Sequence
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.gguf_header import GgufHeader, read_header

# A norm's weights lie in a hole if they are zero, and so are this many bytes on either side.
HOLE_MARGIN_BYTES = 4096
MAX_NORM_BYTES = 1 << 20


def read_model_headers(parts: Sequence[Path], with_vocabulary: bool = True) -> list[GgufHeader]:
    """Reads the header of each part. Raises UserError unless they make a whole language model."""
    headers = [read_header(part, with_vocabulary) for part in parts]
    metadata = headers[0].metadata
    context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    if not isinstance(context, int) or "tokenizer.ggml.tokens" not in metadata:
        raise UserError(
            f"{parts[0]} is not a language model (it may be an adapter or a vision projector). "
            "Give the model's own GGUF file."
        )
    for part, header in zip(parts, headers, strict=True):
        _check_for_holes(part, header)
    return headers


def _check_for_holes(path: Path, header: GgufHeader) -> None:
    """Looks for the zeros that are left where a download set its file's size and then stopped.

    Zeros in a matrix prove nothing, since vocabularies are padded and merged models have layers
    that are switched off. But every layer has norms, and no model has one amid nothing but zeros.
    """
    norms = [tensor for tensor in header.tensors if tensor.name.endswith("norm.weight")]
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
