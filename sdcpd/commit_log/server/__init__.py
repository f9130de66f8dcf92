"""The commit log's side in `serve`, the only process that writes it."""
