"""Rotary frequencies, in radians per position."""

import numpy as np
from jaxtyping import Float64

Frequencies = Float64[np.ndarray, " pairs"]


def base_frequencies(head_dim: int, theta: float) -> Frequencies:
    return float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)


def llama3_scaled(
    frequencies: Frequencies, *, factor: float, low_turns: float, high_turns: float, original_length: int
) -> Frequencies:
    """Slow down by `factor` the pairs that turn few times in the original context, blending into those that do not."""
    turns = original_length * frequencies / (2 * np.pi)
    kept = np.interp(turns, [low_turns, high_turns], [0, 1])
    return frequencies * (kept + (1 - kept) / factor)
