"""What layers remember of a sequence. A mixer declares it, and all sizes follow from that."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, UInt

from pallas_kernels import PAGE_SIZE

# The engine has one group of pages. A `qjax.Cache` has one for each row, so that it can be cut like any batch.
LayerState = UInt[Array, "groups pages kv_heads PAGE_SIZE row_width"]
State = tuple[LayerState, ...]


@dataclasses.dataclass(frozen=True)
class Pages:
    """One device keeps a row of each of its `heads` for every token, or for the last `window`."""

    heads: int
    row_width: int
    dtype: np.dtype
    window: int | None

    @property
    def page_bytes(self) -> int:
        return self.heads * PAGE_SIZE * self.row_width * self.dtype.itemsize

    def type(self, groups: int, pages: int, devices: int = 1) -> jax.ShapeDtypeStruct:
        """In integers, as `KVFormat` stores them."""
        shape = groups, pages, devices * self.heads, PAGE_SIZE, self.row_width
        return jax.ShapeDtypeStruct(shape, np.dtype(f"uint{8 * self.dtype.itemsize}"))


class Pool(NamedTuple):
    """The layers with one `window`, which share a table of pages, and what a page takes in all of them together."""

    window: int | None
    page_bytes: int


def pools_of(layers: Sequence[Pages]) -> tuple[Pool, ...]:
    windows = dict.fromkeys(each.window for each in layers)
    return tuple(Pool(window, sum(each.page_bytes for each in layers if each.window == window)) for window in windows)
