"""One token times rows of floats. A few, such as a router's or an adapter's, may share a launch with packed matrices.

A block takes some whole rows. Each warpgroup loads its span of them straight into registers, where its span of the
token already is, and they add their sums in shared memory.

On an H100, a head of 500 MB takes as long as with XLA. A gated row of 8192 takes longer, since each block works it out.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.sums import Sum
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.plan import WARPGROUPS

# Of a block. Up to half as many weights are loaded before the token is worked out.
MOST_ROWS, MOST_WEIGHTS = 16, 65536
LEAST_BYTES = 32 * 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FloatRows:
    """Each of a launch's choices takes the matrix that it has `chosen`, or the only one. In a kernel, references."""

    weight: Float[Array, "matrices N K"]
    chosen: Int32[Array, " choices"] | None
    bias: Float[Array, " N"] | None
    rows_each: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def rows(self) -> int:
        return self.weight.shape[1]

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows, self.rows_each)

    def in_blocks_of(self, nbytes: int) -> "FloatRows":
        width = self.weight.shape[2]
        wanted = ceil_div(max(nbytes, LEAST_BYTES), width * self.weight.dtype.itemsize)
        return dataclasses.replace(self, rows_each=min(wanted, MOST_ROWS, MOST_WEIGHTS // width, self.rows))

    def buffers(self) -> list[Ref]:
        shapes = row_work.POOL_SHAPE, (self.rows_each, WARPGROUPS * threads.WARPS)
        return [plgpu.SMEM(shape, jnp.float32) for shape in shapes]

    def run(
        self, row: Sum, block: Any, choice: Any, onto: Ref, out: Ref, value: Ref, meetings: Ref, scratch: list[Ref]
    ) -> None:
        """It adds the terms of `onto`. The first block also stores the token's `value`, if that is wanted."""
        (pool, sums), group, first = scratch, jax.lax.axis_index("group"), block * self.rows_each
        spans, weight = row_work.Spans.over(row.width, row.width), self.weight
        matrix: Ref = weight.at[0 if self.chosen is None else jnp.maximum(self.chosen[choice], 0)]

        def load() -> list[Array]:
            rows = (jnp.minimum(first + index, self.rows - 1) for index in range(self.rows_each))
            return [threads.load(matrix.at[each, pl.ds(spans.start(group), spans.size)]) for each in rows]

        early = load() if 2 * self.rows_each * row.width <= MOST_WEIGHTS else None
        loaded, turns = row_work.load(row, spans, group), range(0, self.rows_each, WARPGROUPS)
        vectors = row_work.added_to_product(onto, self.bias)
        all_added = [[ref[jnp.minimum(first + turn + group, self.rows - 1)] for ref in vectors] for turn in turns]
        x, _, _ = row_work.work_out(row, loaded, spans, group, pool, lambda: mosaic.meet(meetings, 0), finds_peak=False)
        if value is not None:
            span = pl.ds(spans.start(group), spans.size)
            pl.when(block == 0)(lambda: mosaic.store(value.at[choice, span], x.astype(row.dtype)))
        x = spans.without_overlap(x, group, row)
        for index, weights in enumerate(early or load()):
            own = sums.at[index, pl.ds(group * threads.WARPS, threads.WARPS)]
            threads.store_warp_totals(own, x * weights.astype(jnp.float32), "sum")
        mosaic.meet(meetings, 1)
        for turn, added in zip(turns, all_added, strict=True):

            @pl.when((turn + group < self.rows_each) & (first + turn + group < self.rows))
            def _(index: Any = turn + group, added: Any = added) -> None:
                terms = [*(sums[index, i] for i in range(sums.shape[1])), *(each.astype(jnp.float32) for each in added)]
                out[first + index] = functools.reduce(operator.add, terms)
