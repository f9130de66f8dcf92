"""JSON schemas as clients write them, turned into rules that llguidance can enforce.

A schema is first normalised, which changes nothing that it permits, and its unions and maps are put
in the words that llguidance knows. If that still cannot enforce it, it is loosened, or refused if
it is strict. Last, its objects are closed to the members that it does not ask for.
"""
