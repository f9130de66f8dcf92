"""Loads and unloads models, and keeps their workers running."""
