"""The processes that embed, rerank or encode images. They take no part in SDCP."""
