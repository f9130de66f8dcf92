"""llama-server's own /embedding."""

from sdcpd.api.dialects.openai.embeddings import EmbeddingsCall


class NativeEmbedding(EmbeddingsCall):
    """A request to /embedding, which gets llama-server's reply whichever field holds its texts."""

    gets_native_reply = True
