"""Heads of more than 256, which are too wide for a warpgroup's registers, and so are taken in pieces."""

import math
from collections.abc import Callable

from jax.experimental import pallas as pl

from pallas_kernels.gpu.mosaic import Ref

WIDEST_WHOLE = 256


def is_wide(size: int) -> bool:
    return size > WIDEST_WHOLE


def piece_width(size: int) -> int:
    return math.gcd(size, 128) if is_wide(size) else size


def pieces(ref: Ref) -> list[Ref]:
    """Runs of its columns."""
    size, width = ref.shape[-1], piece_width(ref.shape[-1])
    return [ref.at[..., start : start + width] for start in range(0, size, width)] if is_wide(size) else [ref]


def for_pieces(work: Callable[..., None], *refs: Ref) -> None:
    """Works on the same piece of each, in a loop. Unrolled, their addresses would be kept in registers, and spill."""
    size, width = refs[0].shape[-1], piece_width(refs[0].shape[-1])
    if is_wide(size):
        pl.loop(0, size // width)(lambda index: work(*(ref.at[..., pl.ds(index * width, width)] for ref in refs)))
    else:
        work(*refs)
