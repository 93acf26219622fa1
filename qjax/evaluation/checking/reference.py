"""What a check asks of the other implementation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32

# The likeliest tokens that are compared at each position.
NUM_TOP = 8


class CannotTellError(Exception):
    """The reference gave nothing to judge by."""


class Probe(NamedTuple):
    """A text, and the positions whose predictions are compared."""

    token_ids: list[int]
    positions: list[int]


class Reference(Protocol):
    """`rounding` is how it computes, as a key of `ROUNDINGS`. `context` is the most tokens that it takes, if known."""

    name: str
    rounding: str
    context: int | None

    def likeliest(self, probe: Probe) -> list[dict[int, float]]:
        """Log-probabilities by token id after each position. Empty where it gives none."""

    def layers(self, probe: Probe) -> Sequence[Float32[np.ndarray, "positions width"]]:
        """As `Decoder.hidden_states` gives them. Empty if it cannot."""

    def token_difference(self, prompt: str | list[dict[str, str]], token_ids: list[int]) -> str | None:
        """How it encodes a text or a chat, if that is known to be otherwise."""

    def known_fault(self) -> str | None:
        """Why it is itself wrong for this checkpoint, if that is known."""
