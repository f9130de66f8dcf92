"""JSON schemas as clients write them, turned into rules that llguidance can enforce.

A schema is first normalised, which changes nothing that it permits. If llguidance still cannot
enforce it, a tool's schema is loosened, and a strict tool's or an answer's is refused.
"""
