"""The process of a model that embeds or reranks. It takes no part in SDCP."""
