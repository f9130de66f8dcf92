"""The process of a verifier or a drafter: it loads a model, and puts that role together."""
