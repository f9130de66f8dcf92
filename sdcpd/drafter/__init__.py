"""The role that proposes tokens, from a small model or from text already seen."""
