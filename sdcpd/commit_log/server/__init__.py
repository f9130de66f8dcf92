"""The commit log's side in `serve`, which alone writes it."""
