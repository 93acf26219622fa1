"""How a multiplying warpgroup of the wide kernel comes by each step's scales.

A load takes about as long as a step of 128 columns, and longer than one of 64, so it has to be made early.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.arrays.basics import ceil_div, pad_to, round_up
from pallas_kernels.block_fp8.reference import BlockScales
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref

RUN = 8

# A warpgroup's sums, for each 128 columns of its tile.
Totals = list[Float32[Array, "64 piece"]]
# `add_step(step, totals, scale)` gives the new totals. It calls `scale(piece)` while that piece is being multiplied,
# which gives its factor for each row, and a list. It returns those lists too, joined.
AddStep = Callable[[Any, Totals, Callable[[int], tuple[Any, list[Any]]]], tuple[Totals, list[Any]]]


class TileScales(NamedTuple):
    """Those of a warpgroup's `rows` and of B from `block` on, for so many `steps` from `first`."""

    refs: Ref
    rows: Any
    block: Any
    first: Any
    steps: int

    def step_by_step(self, add_step: AddStep, totals: Totals) -> Totals:
        """Each step loads the next one's. This needs the fewest registers and instructions."""

        def load(step: Any) -> Any:
            of_a = plgpu.load(self.refs.a.at[self.rows, self.first + step], layout=mosaic.PER_ROW, optimized=False)
            return of_a, [self.refs.b[self.block + piece, self.first + step] for piece in range(len(totals))]

        def add(step: Any, carry: Any) -> Any:
            totals, ((of_a, of_b),) = carry
            # These are used up before the next are asked for, since a thread waits for all its loads at once.
            factors, following = [of_a * each for each in of_b], jnp.minimum(step + 1, self.steps - 1)
            return add_step(step, totals, lambda piece: (factors[piece], [] if piece else [load(following)]))

        return lax.fori_loop(0, self.steps, add, (totals, [load(0)]))[0]

    def in_runs(self, add_step: AddStep, totals: Totals) -> Totals:
        """For a tile of one piece: each run of 8 steps loads the next one's. The scales are `padded_for_runs`."""

        def start_of(step: Any) -> Any:
            return jnp.minimum(self.first + step, self.refs.a.shape[1] - RUN)

        def load(step: Any) -> Any:
            span = pl.ds(start_of(step), RUN)
            return (
                plgpu.load(self.refs.a.at[self.rows, span], layout=mosaic.WGMMA, optimized=False),
                plgpu.load(self.refs.b.at[self.block, span], layout=mosaic.PER_COLUMN, optimized=False),
            )

        def add_run(index: Any, carry: Any) -> Any:
            (totals, (of_a, of_b)), first = carry, index * RUN
            factors, upcoming = of_a * mosaic.along_columns(of_b, len(of_a)), load(first + RUN)
            column = plgpu.broadcasted_iota(jnp.int32, factors.shape, 1, layout=mosaic.WGMMA)

            def add(step: Any, totals: Totals) -> Totals:
                is_own = column == self.first + step - start_of(first)
                return add_step(step, totals, lambda _: (jnp.where(is_own, factors, 0.0).sum(axis=1), []))[0]

            return lax.fori_loop(first, jnp.minimum(first + RUN, self.steps), add, totals), upcoming

        return lax.fori_loop(0, ceil_div(self.steps, RUN), add_run, (totals, load(0)))[0]


def padded_for_runs(scales: BlockScales) -> BlockScales:
    """A thread loads the scales of two steps at once."""
    width = max(RUN, round_up(scales.a.shape[1], 2))
    return BlockScales(pad_to(scales.a, (width,)), pad_to(scales.b, (width,)))
