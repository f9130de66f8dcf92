"""Between text and tokens: tokenizers and grammars."""
