"""A local language-model server that speculates through SDCP."""

__version__ = "0.2.0"
