"""Runs models. Only this package imports llama.cpp."""
