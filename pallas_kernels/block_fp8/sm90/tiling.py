"""How the kernel for many rows cuts a product into tiles, and which of them each block takes."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.target import Target

# The rows that one warpgroup multiplies.
ROWS_EACH = 64
WIDEST = 2 * BLOCK
# Every buffer is a whole number of kB, so only the barriers need more.
BUFFER_BYTES = 224 * 1024
MOST_STAGES = 12
# Tiles are taken in bands this many across, so that neighbours in time share operands in the L2 cache.
BAND = 8

# As measured on an H100: a step by its tile's columns, a launch that adds the splits of K, and moving a megabyte.
STEP_MICROSECONDS = {WIDEST: 0.85, BLOCK: 0.48, BLOCK // 2: 0.34}
SPLIT_MICROSECONDS, MEGABYTE_MICROSECONDS = 2, 0.34


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile is `rows` by `columns`, over one of `splits` equal parts of K, in `steps` of 128.

    Attributes:
        cluster: So many tiles above each other share their B.
        burst: B is fetched for so many steps at once. Memory is quicker for longer pieces of a row.
    """

    rows: int
    columns: int
    splits: int
    steps: int
    cluster: int
    stages: int
    burst: int

    @classmethod
    def of(cls, m: int, n: int, k: int, out_dtype: DTypeLike, target: Target) -> "Tiling":
        rows, multiprocessors = ROWS_EACH if m <= ROWS_EACH else BLOCK, target.multiprocessors
        down, steps = ceil_div(m, rows), k // BLOCK

        def microseconds(choice: tuple[int, int]) -> float:
            splits, columns = choice
            halves = 2 if columns == WIDEST else 1  # see `dense_rounds`
            waves = max(1, ceil_div(down * n // columns * splits * halves, multiprocessors) / halves)
            if n % columns or (splits > 1 and (steps % (2 * splits) or waves > 1)) or (columns == WIDEST and down == 1):
                return math.inf
            multiplying = waves * steps / splits * STEP_MICROSECONDS[columns]
            adding = SPLIT_MICROSECONDS + 2 * 4 * splits * m * n / 1e6 * MEGABYTE_MICROSECONDS  # float32, out and back
            return max(multiplying, n * k / 1e6 * MEGABYTE_MICROSECONDS) + (adding if splits > 1 else 0)

        splits, columns = min(itertools.product((1, 2, 4), STEP_MICROSECONDS), key=microseconds)
        cluster = 2 if down % 2 == 0 and columns >= BLOCK else 1
        tiling = cls.filling(rows, columns, splits, steps // splits, cluster, out_dtype)
        return dataclasses.replace(tiling, burst=math.gcd(tiling.steps, 4, tiling.stages // 3)) if down == 1 else tiling

    @classmethod
    def of_experts(cls, rows_each: int, k: int, out_dtype: DTypeLike) -> "Tiling":
        """Neighbouring tiles may have different experts, so they form no cluster."""
        return cls.filling(BLOCK, BLOCK if rows_each % WIDEST else WIDEST, 1, k // BLOCK, 1, out_dtype)

    @classmethod
    def filling(cls, rows: int, columns: int, splits: int, steps: int, cluster: int, out_dtype: DTypeLike) -> "Tiling":
        """With all the stages that shared memory holds."""
        result = rows * min(columns, BLOCK) * jnp.dtype(out_dtype if splits == 1 else jnp.float32).itemsize
        stages = min((BUFFER_BYTES - result) // ((rows + columns) * BLOCK), MOST_STAGES)
        return cls(rows, columns, splits, steps, cluster, stages, burst=1)

    def clusters(self, m: int, n: int) -> tuple[int, int, int]:
        """How many there are down, across and along K."""
        return m // (self.rows * self.cluster), n // self.columns, self.splits


class Tile(NamedTuple):
    """Its first row and column, the first of its rows of B, and which split of K it covers."""

    row: Any
    column: Any
    b_row: Any
    part: Any


class Round(NamedTuple):
    """A block does `count` tiles of so many `columns`, and `locate` finds each from its number."""

    count: Any
    columns: int
    locate: Callable[[Any], Tile]


def dense_rounds(tiling: Tiling, m: int, n: int, worker: Any, workers: int, place_in_cluster: Any) -> list[Round]:
    clusters = tiling.clusters(m, n)
    # A last round that would leave most of the card idle is done in half tiles instead.
    left_over = math.prod(clusters) % workers
    halved = left_over if tiling.columns == WIDEST and 2 * left_over <= workers else 0
    whole = math.prod(clusters) - halved

    def locate(index: Any, skipped: Any = 0) -> Tile:
        row, column = plgpu.planar_snake(lax.div(index, tiling.splits), clusters[:2], 1, BAND)
        row, column = (row * tiling.cluster + place_in_cluster) * tiling.rows, column * tiling.columns + skipped
        return Tile(row, column, column, lax.rem(index, tiling.splits))

    count = lax.div(whole - worker + workers - 1, workers)
    rounds = [Round(count, tiling.columns, lambda turn: locate(turn * workers + worker))]
    if halved:
        count = (worker < 2 * halved).astype(jnp.int32)
        rounds.append(Round(count, BLOCK, lambda _: locate(whole + lax.div(worker, 2), lax.rem(worker, 2) * BLOCK)))
    return rounds


def expert_rounds(tiling: Tiling, experts: TileExperts, busy_tiles: Any, worker: Any, workers: int) -> list[Round]:
    """Row by row, which keeps an expert in the L2 cache for all of its tiles."""
    across = experts.stacking.outputs // tiling.columns

    def locate(turn: Any) -> Tile:
        row, column = (
            lax.div(turn * workers + worker, across),
            lax.rem(turn * workers + worker, across) * tiling.columns,
        )
        return Tile(row * tiling.rows, column, experts.row(row, column), 0)

    return [Round(lax.div(busy_tiles * across - worker + workers - 1, workers), tiling.columns, locate)]
