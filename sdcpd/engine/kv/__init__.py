"""Shares a model's KV memory among sessions."""
