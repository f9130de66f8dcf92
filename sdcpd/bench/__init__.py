"""Compares OpenAI-compatible servers, timing at the client."""
