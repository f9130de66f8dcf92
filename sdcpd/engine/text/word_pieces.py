"""BERT's WordPiece tokenizer, from the `tokenizers` package that transformers uses too.

llama.cpp's own keeps only the first letter of a Korean syllable, drops the vowel signs of Indian
scripts, and cuts up words of any length, so it would give the model tokens it was not trained on.
"""

from collections.abc import Callable, Mapping

import tokenizers

from sdcpd.models.word_piece_format import CONTINUATION, MAX_WORD_LENGTH, WORD_START

# No text can spell this piece, since each bracket is a word by itself.
_UNKNOWN = "[UNK]"


def word_piece_encoder(
    pieces: Mapping[str, int], unknown: int, lowercases: bool, strips_accents: bool
) -> Callable[[str], list[int]]:
    """Returns a function that tokenises a text on the calling thread, and adds no special token.

    `pieces` are spelled as in a GGUF file, and leave out the special tokens.
    """
    tokenizers.set_max_threads(1)  # or a long text would start a pool beside the model's threads
    vocabulary = {
        piece[1:] if piece.startswith(WORD_START) else CONTINUATION + piece: token
        for piece, token in pieces.items()
    }
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(
            vocabulary | {_UNKNOWN: unknown},
            unk_token=_UNKNOWN,
            continuing_subword_prefix=CONTINUATION,
            max_input_chars_per_word=MAX_WORD_LENGTH,
        )
    )
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        strip_accents=strips_accents, lowercase=lowercases
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    compiled = tokenizer.compile()
    return lambda text: compiled.encode(text).ids
