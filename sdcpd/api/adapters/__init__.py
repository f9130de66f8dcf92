"""One thin adapter for each API: from its body to GenerationRequests, and from Answers back."""
