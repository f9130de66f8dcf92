"""Hosts the models that embed or rerank. Their own process is in `sdcpd/encoder/`."""
