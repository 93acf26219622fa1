"""One block's share of one token times a packed matrix.

A block is four warpgroups. It takes some tiles of 64 weight rows, over a share of K that the warpgroups divide. Each
asks for its span of the row, and then for its own weights: the other way round, the row would queue behind them. While
those travel, all four work out the row and leave it in shared memory. Each then streams its steps of every tile, and
at the end they add their sums to each other's and to the residual.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import ceil_div, round_up
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.arrays.sums import Sum
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import LANES, ROW_TILE, STEP
from pallas_kernels.linear.vector import row_work, threads
from pallas_kernels.linear.vector.byte_tiles import ByteTiles
from pallas_kernels.linear.vector.plan import WARPGROUPS, Plan
from pallas_kernels.linear.vector.word_tiles import WordTiles
from pallas_kernels.target import Target

Tiles = WordTiles | ByteTiles
Cursor = tuple[Any, Any]  # a tile and a step
MEETINGS = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """What is streamed, the scale that multiplies the result if it covers whole rows or is one for all, and a bias.

    Of a stack, each of a launch's choices takes the `rows` of its own one of the `experts`. With a `row` to
    multiply in place of the launch's, choice i takes expert i.
    """

    tiles: Tiles
    row_scale: Float[Array, " rows"] | None
    bias: Float[Array, " rows"] | None
    rows: int = dataclasses.field(metadata={"static": True})
    experts: TileExperts | None = None
    row: Sum | None = None
    tiles_each: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def tile_count(self) -> int:
        return ceil_div(self.rows, ROW_TILE)

    @property
    def blocks(self) -> int:
        """For each split."""
        return ceil_div(self.tile_count, self.tiles_each)


def buffers(row: Sum, matrix: Matrix, plan: Plan) -> list[Ref]:
    tiles = matrix.tiles
    columns = WARPGROUPS * _spans(row, tiles, plan).size
    return [
        tiles.buffers(WARPGROUPS * plan.stages),
        plgpu.SMEM((columns,), jnp.dtype(f"int{8 * tiles.dtype.itemsize}")),
        plgpu.SMEM((columns // tiles.group,), jnp.float32),
        plgpu.SMEM(row_work.POOL_SHAPE, jnp.float32),
        plgpu.SMEM((matrix.tiles_each, WARPGROUPS, ROW_TILE), jnp.float32),
    ]


def _reads_all(row: Sum, tiles: Tiles) -> bool:
    return row.norm is not None or tiles.needs_peak


def _spans(row: Sum, tiles: Tiles, plan: Plan) -> row_work.Spans:
    width = round_up(row.width, STEP)
    spans = row_work.Spans.over(width if _reads_all(row, tiles) else plan.steps * STEP, width, tiles.inputs)
    return spans if tiles.folding is None else spans._replace(slot=tiles.folding.slot)


class Share:
    """A warpgroup's tiles and steps, in `block` of split `part`. The leaves of `matrix` are references."""

    def __init__(
        self, matrix: Matrix, plan: Plan, width: int, block: Any, part: Any, expert: Any, target: Target
    ) -> None:
        self.matrix, self.plan, self.part, self.all_steps = matrix, plan, part, ceil_div(width, STEP)
        self.first_tile, self.expert, self.is_hopper = block * matrix.tiles_each, expert, target.is_hopper
        self.end_tile = jnp.minimum(self.first_tile + matrix.tiles_each, matrix.tile_count)
        if matrix.experts is not None:
            self.end_tile = jnp.where(self.expert >= 0, self.end_tile, self.first_tile)
        self.first_step = part * plan.steps + lax.axis_index("group") * plan.steps_each
        block_end = jnp.minimum((part + 1) * plan.steps, self.all_steps)
        self.end_step = jnp.minimum(self.first_step + plan.steps_each, block_end)

    def stored(self, tile: Any) -> Any:
        """Where it lies in the matrix, or in the stack."""
        tile, experts = jnp.minimum(tile, self.matrix.tile_count - 1), self.matrix.experts
        if experts is None:
            return tile
        return lax.div(experts.stacking.row(jnp.maximum(self.expert, 0), tile * ROW_TILE), ROW_TILE)

    def after(self, cursor: Cursor) -> Cursor:
        tile, step = cursor
        wraps = step + 1 >= self.end_step
        return jnp.where(wraps, tile + 1, tile), jnp.where(wraps, self.first_step, step + 1)

    def exists(self, cursor: Cursor) -> Any:
        return (cursor[0] < self.end_tile) & (cursor[1] < self.end_step)

    def run(self, row: Sum, onto_gmem: Ref, out_gmem: Ref, ready: Ref, meetings: Ref, scratch: list[Ref]) -> None:
        """Stores its rows of the matrix's product in `out_gmem`. The first split adds `onto_gmem` and any bias."""
        w: Any = self.matrix.tiles
        (ring, x_smem, numbers, pool, sums), plan, group = scratch, self.plan, lax.axis_index("group")
        spans, first_tile = _spans(row, w, plan), self.first_tile
        spans = spans if _reads_all(row, w) else spans._replace(first=self.part * plan.steps * STEP)

        def fetch(index: Any, cursor: Cursor, *, commits: bool = False) -> None:
            @pl.when(self.exists(cursor))
            def _() -> None:
                if commits:
                    streaming.commit(ready is not None)
                slot = group * plan.stages + index
                with read_once(ready is not None):
                    w.fetch(ring, self.stored(cursor[0]), cursor[1], slot, streaming.barrier_of(ready, slot))

        def fill(index: Any, cursor: Cursor) -> Cursor:
            fetch(index, cursor)
            return self.after(cursor)

        def look_ahead(cursor: Cursor) -> Any:
            return w.look_ahead(self.stored(cursor[0]), jnp.minimum(cursor[1], self.all_steps - 1))

        to_finish = [turn * WARPGROUPS + group for turn in range(ceil_div(self.matrix.tiles_each, WARPGROUPS))]
        loaded = row_work.load(row, spans, group)
        tile_ends = [self._ends(onto_gmem, first_tile + index) for index in to_finish]
        ahead = look_ahead((first_tile, self.first_step))
        upcoming = mosaic.rolled_loop(plan.stages, fill, (first_tile, self.first_step))

        w.set_up(ring, group)
        x, peak, _ = row_work.work_out(
            row, loaded, spans, group, pool, lambda: mosaic.meet(meetings, 0), finds_peak=w.needs_peak
        )
        encoded, own_numbers, number_places = w.encode(x, peak)
        mosaic.store(x_smem.at[pl.ds(group * spans.size, spans.size)], lax.bitcast_convert_type(encoded, x_smem.dtype))
        numbers_each = spans.size // w.group
        own = numbers.at[pl.ds(group * numbers_each, numbers_each)]
        threads.store_at(own, number_places, own_numbers, runs_agree=True)
        mosaic.meet(meetings, 1)

        def multiply_tile(tile: Any, state: Any) -> Any:
            def multiply_step(step: Any, carry: Any) -> Any:
                total, (turn, upcoming, ahead) = carry
                index, place, following = lax.rem(turn, plan.stages), spans.place(step * STEP), self.after((tile, step))
                slot, next_ahead = group * plan.stages + index, look_ahead(following)
                streaming.wait_in_ring(ready, slot, (plan.stages - 1) * w.copies, lambda: self.exists(following))

                def release() -> None:
                    """Only a refill needs a commit after the slot's loads, but other cards spill without one."""
                    if not self.is_hopper:
                        streaming.commit(ready is not None)
                    fetch(index, upcoming, commits=self.is_hopper)

                step_numbers = numbers.at[pl.ds(lax.div(place, w.group), STEP // w.group)]
                total += w.product(ring, slot, x_smem.at[pl.ds(place, STEP)], step_numbers, ahead, release)
                return total, (turn + 1, self.after(upcoming), next_ahead)

            start = mosaic.zeros((ROW_TILE, LANES)), state
            total, state = lax.fori_loop(self.first_step, self.end_step, multiply_step, start)
            mosaic.store(sums.at[tile - first_tile, group], w.sum_lanes(total))
            return state

        lax.fori_loop(first_tile, self.end_tile, multiply_tile, (jnp.int32(0), upcoming, ahead))
        mosaic.meet(meetings, 2)
        for index, (scale, residual) in zip(to_finish, tile_ends, strict=True):

            @pl.when(first_tile + index < self.end_tile)
            def _(index: Any = index, scale: Any = scale, residual: Any = residual) -> None:
                own = (plgpu.load(sums.at[index, i], layout=mosaic.PER_ROW, optimized=False) for i in range(WARPGROUPS))
                y = functools.reduce(operator.add, own)
                y = y if scale is None else y * scale
                if residual:
                    y += functools.reduce(operator.add, residual) * (self.part == 0).astype(jnp.float32)
                self._store(out_gmem, first_tile + index, y, sums.at[index, 0])

    def _store(self, out_gmem: Ref, tile: Any, y: Float32[Array, " 64"], spare: Ref) -> None:
        """Of a last tile, only the rows that are no padding. For XLA to cut them off would be a launch."""
        whole, rest = divmod(self.matrix.rows, ROW_TILE)

        def store_whole() -> None:
            mosaic.store(out_gmem.at[pl.ds(tile * ROW_TILE, ROW_TILE)], y)

        def store_rest() -> None:
            mosaic.store(spare, y)
            streaming.commit(has_tma=False)
            for index in range(rest):
                out_gmem[whole * ROW_TILE + index] = spare[index]

        if whole and rest:
            return lax.cond(tile < whole, store_whole, store_rest)
        return store_whole() if whole else store_rest()

    def _ends(self, onto_gmem: Ref, tile: Any) -> tuple[Any, Any]:
        """A tile's scale, and what is added. They are loaded first, since nothing would hide that wait at the end."""

        def rows_of(ref: Ref) -> Float32[Array, " 64"]:
            if ref.shape == (1,):
                return ref[0].astype(jnp.float32)
            own = ref.at[pl.ds(self.stored(tile) * ROW_TILE, ROW_TILE)]
            return plgpu.load(own, layout=mosaic.PER_ROW, optimized=False).astype(jnp.float32)

        scale = None if self.matrix.row_scale is None else rows_of(self.matrix.row_scale)
        return scale, list(map(rows_of, row_work.added_to_product(onto_gmem, self.matrix.bias)))
