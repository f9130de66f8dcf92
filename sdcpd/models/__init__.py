"""Names, stores and identifies model files, without loading them."""
