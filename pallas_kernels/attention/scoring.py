"""How a query scores keys, and which of them it sees."""

import dataclasses
import math
import numbers

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.scheme import is_positive_integer
from pallas_kernels.attention.pages import PAGE_SIZE


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A score is `soft_cap * tanh(q . k * scale / soft_cap)`. Position i sees the keys j with i - window < j <= i."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None

    @classmethod
    def of(
        cls, head_size: int, scale: float | None = None, window: int | None = None, soft_cap: float | None = None
    ) -> "Scoring":
        """Checks a caller's options."""
        if window is not None and not is_positive_integer(window):
            raise ValueError(f"window must be a positive integer or None, not {window!r}")
        if soft_cap is not None and not (isinstance(soft_cap, numbers.Real) and 0 < float(soft_cap) < math.inf):
            raise ValueError(f"soft_cap must be a finite, positive number or None, not {soft_cap!r}")
        return cls(
            head_size**-0.5 if scale is None else float(scale),
            None if window is None else int(window),
            None if soft_cap is None else float(soft_cap),
        )

    def over(self, keys: int) -> "Scoring":
        """Without a window that holds all `keys`."""
        return dataclasses.replace(self, window=None) if self.window is not None and self.window >= keys else self

    def most_pages(self, table_width: int, queries: int = 1) -> int:
        """The most pages that a run of queries can see."""
        if self.window is None:
            return table_width
        return min(table_width, ceil_div(self.window + queries - 2, PAGE_SIZE) + 1)
