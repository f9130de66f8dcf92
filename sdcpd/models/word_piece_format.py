"""How a GGUF file holds a WordPiece vocabulary. The converter writes it, and encoders read it."""

# GGUF puts this before each piece that begins a word, where WordPiece marks the others.
WORD_START = "\u2581"
CONTINUATION = "##"
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
# A longer word is one unknown token. A file cannot state another limit.
MAX_WORD_LENGTH = 100
