"""Takes tokens back from models whose state cannot simply be cut short."""
