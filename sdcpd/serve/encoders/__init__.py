"""Hosts what embeds, reranks or encodes images. Their own processes are in `sdcpd/encoder/`."""
