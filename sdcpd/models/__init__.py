"""Finds, downloads, converts and identifies model files."""
