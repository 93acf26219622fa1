"""Numbers that have been through float32 or a formula, as their authors wrote them."""

import math

# What a few float32 operations lose. A GGUF file's numbers have been through those.
TOLERANCE = 2e-6


def tidy(value: float, tolerance: float = 1e-7) -> float:
    """The shortest decimal that is this close."""
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if math.isclose(each, value, rel_tol=tolerance))
