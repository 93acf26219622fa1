"""Rotary frequencies, in radians per position."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from checkpoints_convert.spec import Rope

Frequencies = Float64[np.ndarray, " pairs"]
MOST_POSITIONS = 2**31 - 1


class Scaled(NamedTuple):
    """`extended_context` is how far its scaling reaches, if that is beyond the stated context."""

    rope: Rope
    extended_context: int | None = None


def base_frequencies(head_dim: int, theta: float) -> Frequencies:
    return float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)


def llama3_scaled(
    frequencies: Frequencies, *, factor: float, low_turns: float, high_turns: float, original_length: int
) -> Frequencies:
    """Slow down by `factor` the pairs that turn few times in the original context, blending into those that do not."""
    turns = original_length * frequencies / (2 * np.pi)
    kept = np.interp(turns, [low_turns, high_turns], [0, 1])
    return frequencies * (kept + (1 - kept) / factor)


def yarn_scaled(
    size: int,
    theta: float,
    *,
    factor: float,
    low_turns: float,
    high_turns: float,
    original_length: float,
    truncate: bool,
) -> Frequencies:
    """As `llama3_scaled`, but the blend is linear in the pair's index. `truncate` widens it to whole pairs."""

    def pair_that_makes(turns: float) -> float:
        return size / 2 * math.log(original_length / (2 * math.pi * turns), theta)

    first, last = pair_that_makes(high_turns), pair_that_makes(low_turns)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    return base_frequencies(size, theta) * (1 - slowed + slowed / factor)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def of(
    frequencies: Frequencies, magnitude: float = 1.0, short: Frequencies | None = None, short_context: int | None = None
) -> Rope:
    listed = None if short is None else tuple(short.tolist())
    return Rope(tuple(frequencies.tolist()), float(magnitude), listed, short_context)


def extension(reach: float, context: int) -> int | None:
    reach = int(min(reach, MOST_POSITIONS))
    return reach if reach > context else None
