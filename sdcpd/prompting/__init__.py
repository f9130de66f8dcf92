"""Requests, schemas and output formats, which both `serve` and the preparer need."""
