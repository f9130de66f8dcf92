"""The prefix cache's side in a worker, which saves KV and restores it."""
