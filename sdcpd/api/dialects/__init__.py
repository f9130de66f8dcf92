"""One adapter for each API: from its bodies to GenerationRequests, and from Answers back."""
