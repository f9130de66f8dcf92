"""The processes that turn users' text into tokens and grammars, so that `serve` never does."""
