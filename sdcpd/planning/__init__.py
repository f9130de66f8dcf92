"""Decides, before a worker starts, where a model runs and what it may use."""
