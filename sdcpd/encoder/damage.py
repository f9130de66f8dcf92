"""Tells an encoder's usable outputs from those that damaged weights give."""

import numpy as np
from numpy.typing import NDArray

# The first pass reads these, as texts to embed or as documents for the query. Any model that works
# tells them apart.
PROBE_QUERY = "What barks?"
PROBE_TEXTS = ["Dogs bark.", "Tea is at five."]


def defect_of(outputs: NDArray[np.float32], are_scores: bool) -> str | None:
    """Says what is wrong with these rows, or returns None if each is a usable score or vector."""
    if not np.isfinite(outputs).all():
        return "NaN or infinity"
    if are_scores:
        return None
    # A vector of huge or minute numbers has no length in single precision, and would be normalised
    # to zeros.
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(outputs, axis=1)
    if not np.isfinite(lengths).all():
        return "a vector of infinite length"
    return None if lengths.all() else "a vector of zeros"


def defect_of_model(outputs: NDArray[np.float32], are_scores: bool) -> str | None:
    """Says how the outputs for different inputs show that the model can serve no request."""
    # One bad row may be an overflow on that input alone, which fails only such requests.
    defects = [defect_of(row[np.newaxis], are_scores) for row in outputs]
    if all(defects):
        return defects[0]
    # Layers of zeros pass on only their biases, which look like any other score or vector.
    if len(outputs) > 1 and (outputs == outputs[0]).all():
        return "the same output for different texts"
    return None
