"""Gives a BERT reranker the token types that llama.cpp leaves out.

Such a model tells the query from the document by a vector that it adds to each token, one for each
of the two. llama.cpp always adds the query's. But it takes rows of numbers in place of tokens, so
we look the tokens up ourselves, and add the difference of the two vectors to the document's rows.
"""

from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from sdcpd.errors import UserError
from sdcpd.models.gguf_header import GgufHeader, TensorInfo, read_header


class TypedRows:
    """A reranker's token embeddings, with the vector that marks a token as the document's."""

    def __init__(self, path: Path, header: GgufHeader, tokens: TensorInfo, types: TensorInfo):
        self._kind = GGMLQuantizationType(tokens.kind)
        self._table = _stored_rows(path, header, tokens)
        vectors = dequantize(_stored_rows(path, header, types), GGMLQuantizationType(types.kind))
        self._difference = vectors[1] - vectors[0]

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """Reads them from a file, or returns None if both texts of a pair have the same type."""
        header = read_header(path)
        tensors = {tensor.name: tensor for tensor in header.tensors}
        tokens, types = tensors.get("token_embd.weight"), tensors.get("token_types.weight")
        # It is the tokenizer that assigns types, and only WordPiece's uses the second.
        is_word_piece = header.metadata.get("tokenizer.ggml.model") == "bert"
        if not (is_word_piece and tokens and types and types.shape[1:] >= (2,)):
            return None
        try:
            typed = cls(path, header, tokens, types)
            typed.rows(np.zeros(1, np.int32), 0)
        except (OSError, ValueError, NotImplementedError) as error:
            raise UserError(f"The token embeddings of {path} cannot be read: {error}") from None
        return typed

    def rows(self, tokens: NDArray[np.int32], second_start: int) -> NDArray[np.float32]:
        """Returns the model's input for a pair whose document begins at `second_start`."""
        rows = np.asarray(dequantize(self._table[tokens], self._kind), np.float32)
        rows[second_start:] += self._difference
        return rows


def _stored_rows(path: Path, header: GgufHeader, tensor: TensorInfo) -> NDArray[np.uint8]:
    data = np.fromfile(path, np.uint8, tensor.num_bytes, offset=header.data_start + tensor.offset)
    return data.reshape(tensor.shape[1], -1)
