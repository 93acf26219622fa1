"""How the kernel for chunks shares its work among blocks.

A strip is 64 queries of one head. Strips are counted through the query heads that share a head of the cache, and then
through the tokens. A tile is two or three in a row, all of one sequence, or a single one of a wide head.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.places import STRIP, Places
from pallas_kernels.attention.sm80.wide import is_wide
from pallas_kernels.target import Target

MOST_SPLITS = 16
# What starting and finishing a block is assumed to cost, in steps.
OVERHEAD_STEPS = 4
# A step's relative time, for each count of strips. A third fills gaps that two leave on the tensor cores.
STEP_TIME = {1: 5, 2: 5, 3: 6}
_NO_POSITION = 2**30


class Extent(NamedTuple):
    """How many `chunks` to expect, the most that there may be, and how many `pages` to expect each to see."""

    chunks: int
    most_chunks: int
    pages: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block has so many `strips` and one of `splits` shares of their pages, `step_pages` at a time."""

    strips: int
    step_pages: int
    splits: int

    @classmethod
    def of(cls, head_size: int, kv_heads: int, all_strips: int, extent: Extent, target: Target) -> "Tiling":
        """The one that should finish first, given how its blocks fill the card."""
        # A head of 256 leaves registers for neither a third strip nor a second page.
        strip_counts, step_pages = ((2, 3), 2) if head_size <= 128 else ((1 if is_wide(head_size) else 2,), 1)
        steps = ceil_div(extent.pages, step_pages)

        def waves(tiling: Tiling) -> int:
            tiles = extent.chunks * ceil_div(all_strips // extent.chunks, tiling.strips)
            return ceil_div(kv_heads * tiles * tiling.splits, target.multiprocessors)

        def time(tiling: Tiling) -> float:
            return waves(tiling) * (steps / tiling.splits + OVERHEAD_STEPS) * STEP_TIME[tiling.strips]

        most_splits = max(1, min(steps // OVERHEAD_STEPS, MOST_SPLITS))
        tilings = (cls(strips, step_pages, splits + 1) for strips in strip_counts for splits in range(most_splits))
        # Partial results are float32, so only a little work is worth splitting.
        return min((each for each in tilings if each.splits == 1 or waves(each) <= 2), key=time)


class Tile(NamedTuple):
    """So many `strips` from `first` on, and their positions' range. `latest` is negative if all are padding."""

    first: Array
    strips: Array
    sequence: Array
    length: Array
    earliest: Array
    latest: Array


def list_tiles(places: Places, group: int, strips: int, most_chunks: int) -> Int32[Array, "tiles fields"]:
    """A `Tile` in each row. The latest, which see the most keys, come first, and empty ones last."""
    assert places.strips is not None
    owners, positions = places.strips, places.positions.reshape(-1, STRIP)
    index, total = jnp.arange(len(owners)), len(owners) * group
    most = min(most_chunks * ceil_div(total // most_chunks, strips), total)
    run_starts = lax.cummax(jnp.where(owners != jnp.roll(owners, 1), index, 0))
    opens = (((index - run_starts)[:, None] * group + jnp.arange(group)) % strips == 0).reshape(-1)
    firsts = jnp.flatnonzero(opens, size=most + 1, fill_value=total)
    order = (opens.sum() - 1 - jnp.arange(most)) % most
    first, count = firsts[order], firsts[order + 1] - firsts[order]

    first = jnp.minimum(first, total - 1)
    own = jnp.minimum(first[:, None] + jnp.arange(strips), (first + count - 1)[:, None]) // group
    latest, earliest = positions.max(axis=1), jnp.where(positions >= 0, positions, _NO_POSITION).min(axis=1)
    lengths = jnp.zeros(len(places.table), jnp.int32).at[owners].max(latest + 1)
    sequence = jnp.maximum(owners[first // group], 0)
    length = jnp.minimum(lengths[sequence], places.table.shape[1] * PAGE_SIZE)
    tile = Tile(first, count, sequence, length, earliest[own].min(1), jnp.where(count > 0, latest[own].max(1), -1))
    return jnp.stack(tile, axis=1).astype(jnp.int32)
