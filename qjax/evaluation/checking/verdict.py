"""What a check found."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple


class Gap(NamedTuple):
    """The mean absolute difference of log-probabilities, in nats, at so many `positions` of texts of `tokens`."""

    gap: float
    tolerance: float
    tokens: int
    positions: int

    @property
    def is_close(self) -> bool:
        return self.gap <= self.tolerance  # which NaN is not


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """`outcome` is "unknown" if the reference could not judge.

    Attributes:
        gaps: For the "short" texts and the "long" one.
        roundings: How "qjax" and the "reference" compute, from which the tolerances follow.
        first_layer: Where the two part, such as "layer 3" or "the head". Only `transformers` can tell.
    """

    outcome: Literal["pass", "fail", "unknown"]
    reason: str
    gaps: Mapping[str, Gap] = dataclasses.field(default_factory=dict)
    roundings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    first_layer: str | None = None

    def __repr__(self) -> str:
        lines = [f"{side:<10} computes with {ways}" for side, ways in self.roundings.items()]
        for name, (gap, tolerance, tokens, positions) in self.gaps.items():
            lines.append(f"{name:<10} gap {gap:.2g}, tolerance {tolerance:.2g} ({positions} of {tokens} tokens)")
        return "\n".join([*lines, f"{self.outcome.upper()}: {self.reason}"])
