"""A short-lived process that asks llama.cpp about this machine, so that `serve` never has to."""
