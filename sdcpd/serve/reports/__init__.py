"""What `serve` tells of itself, at /status and /metrics."""
