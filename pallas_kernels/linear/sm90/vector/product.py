"""One token times a packed matrix, on Hopper.

A block is four warpgroups, and has a multiprocessor to itself. It takes some tiles of 64 weight rows, over a share of
K that the warpgroups divide. Each starts fetching its own weights at once. While those travel, all four work out the
row and leave it in shared memory. Each then streams its steps of every tile, and at the end they add their sums to
each other's and to the residual.

A launch spends about 4 us on starting and draining, in which memory idles. Prefetching the next matrix into the L2
cache gains only 1%, and a third or fourth stage loses. It would take a kernel that streams from one matmul to the next.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import LANES, ROW_TILE, STEP
from pallas_kernels.linear.sm90.vector import row_work, threads
from pallas_kernels.linear.sm90.vector.byte_tiles import ByteTiles
from pallas_kernels.linear.sm90.vector.plan import WARPGROUPS, Plan
from pallas_kernels.linear.sm90.vector.word_tiles import WordTiles
from pallas_kernels.target import Target

Tiles = WordTiles | ByteTiles
Cursor = tuple[Any, Any]  # a tile and a step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """What is streamed, and the scale that multiplies the result if it covers whole rows, or is one for all."""

    tiles: Tiles
    row_scale: Float[Array, " rows"] | None
    rows: int = dataclasses.field(metadata={"static": True})


def plan_for(row: Sum, matrices: Sequence[Matrix], target: Target) -> Plan:
    def fits(plan: Plan) -> bool:
        return all(mosaic.bytes_of(_buffers(row, matrix.tiles, plan)) <= mosaic.SHARED_BYTES for matrix in matrices)

    tiles = [matrix.rows // ROW_TILE for matrix in matrices]
    return next(filter(fits, Plan.choices(tiles, row.width // STEP, target.multiprocessors)))


def _reads_all(row: Sum, tiles: Tiles) -> bool:
    return row.norm is not None or tiles.needs_peak


def _spans(row: Sum, tiles: Tiles, plan: Plan) -> row_work.Spans:
    return row_work.Spans.over(row.width if _reads_all(row, tiles) else plan.steps * STEP, row.width)


def _buffers(row: Sum, tiles: Tiles, plan: Plan) -> list[Ref]:
    columns = WARPGROUPS * _spans(row, tiles, plan).size
    return [
        tiles.buffers(WARPGROUPS * plan.stages),
        plgpu.SMEM((columns,), jnp.dtype(f"int{8 * tiles.dtype.itemsize}")),
        plgpu.SMEM((columns // tiles.group,), jnp.float32),
        plgpu.SMEM(row_work.POOL_SHAPE, jnp.float32),
        plgpu.SMEM((plan.tiles, WARPGROUPS, ROW_TILE), jnp.float32),
    ]


@functools.partial(jax.jit, static_argnames="plan")
def vector_product(row: Sum, matrices: Sequence[Matrix], onto: Terms | None, plan: Plan) -> Float32[Array, "splits N"]:
    """The matrices' rows follow each other in the result, and their blocks in the grid."""
    rows = [0, *itertools.accumulate(matrix.rows for matrix in matrices)]
    blocks = [0, *itertools.accumulate(ceil_div(matrix.rows // ROW_TILE, plan.tiles) for matrix in matrices)]
    assert onto is None or len(matrices) == 1

    def vector_matmul(row: Sum, matrices: Sequence[Matrix], onto_gmem: Ref, out_gmem: Ref, *barriers: Ref) -> None:
        block, (meetings, *ready) = lax.axis_index("rows"), barriers
        for index, matrix in enumerate(matrices):

            @pl.when((block >= blocks[index]) & (block < blocks[index + 1]))
            def _(index: int = index, matrix: Matrix = matrix) -> None:
                own = row, matrix, plan, block - blocks[index], rows[index], onto_gmem, out_gmem, ready[index], meetings
                pl.run_scoped(
                    functools.partial(_run_block, *own), _buffers(row, matrix.tiles, plan), collective_axes="group"
                )

    return plgpu.kernel(
        vector_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, rows[-1]), jnp.float32),
        scratch_types=[
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=3),
            *(
                plgpu.Barrier(num_arrivals=each.tiles.copies, num_barriers=WARPGROUPS * plan.stages)
                for each in matrices
            ),
        ],
        grid=(plan.splits, blocks[-1]),
        grid_names=("split", "rows"),
        num_threads=WARPGROUPS,
        thread_name="group",
        # Meetings and commits order every access.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(row, matrices, onto)


def _run_block(
    row: Sum,
    matrix: Matrix,
    plan: Plan,
    block: Any,
    first_row: int,
    onto_gmem: Ref,
    out_gmem: Ref,
    ready: Ref,
    meetings: Ref,
    scratch: list[Ref],
) -> None:
    w: Any = matrix.tiles
    buffers, x_smem, numbers, pool, sums = scratch
    all_tiles, all_steps, spans = matrix.rows // ROW_TILE, row.width // STEP, _spans(row, w, plan)
    numbers_each = spans.size // w.group
    part, group = lax.axis_index("split"), lax.axis_index("group")
    first_tile = block * plan.tiles
    end_tile = jnp.minimum(first_tile + plan.tiles, all_tiles)
    block_step = part * plan.steps
    first_step = block_step + group * plan.steps_each
    end_step = jnp.minimum(first_step + plan.steps_each, jnp.minimum(block_step + plan.steps, all_steps))

    def after(cursor: Cursor) -> Cursor:
        tile, step = cursor
        wraps = step + 1 >= end_step
        return jnp.where(wraps, tile + 1, tile), jnp.where(wraps, first_step, step + 1)

    def fetch(cursor: Cursor, slot: Any) -> None:
        exists = (cursor[0] < end_tile) & (cursor[1] < end_step)
        pl.when(exists)(lambda: w.fetch(buffers, *cursor, slot, ready.at[slot]))

    def look_ahead(cursor: Cursor) -> Any:
        return w.look_ahead(jnp.minimum(cursor[0], all_tiles - 1), jnp.minimum(cursor[1], all_steps - 1))

    def meet(which: int) -> None:
        mosaic.meet(meetings.at[which])

    def rows_of(ref: Ref, tile: Any) -> Float32[Array, " 64"]:
        if ref.shape == (1,):
            return ref[0].astype(jnp.float32)
        own = ref.at[pl.ds(jnp.minimum(tile, all_tiles - 1) * ROW_TILE, ROW_TILE)]
        return plgpu.load(own, layout=mosaic.PER_ROW, optimized=False).astype(jnp.float32)

    def ends(tile: Any) -> tuple[Any, Any]:
        """A tile's scale and residual. They are loaded first, since nothing would hide that wait at the end."""
        scale = None if matrix.row_scale is None else rows_of(matrix.row_scale, tile)
        return scale, [] if onto_gmem is None else [rows_of(onto_gmem.at[i], tile) for i in range(onto_gmem.shape[0])]

    def fill(slot: Any, cursor: Cursor) -> Cursor:
        fetch(cursor, group * plan.stages + slot)
        return after(cursor)

    upcoming = lax.fori_loop(0, plan.stages, fill, (first_tile, first_step))
    to_finish = [turn * WARPGROUPS + group for turn in range(ceil_div(plan.tiles, WARPGROUPS))]
    tile_ends, ahead = [ends(first_tile + index) for index in to_finish], look_ahead((first_tile, first_step))

    w.set_up(buffers, group)
    own_spans = spans if _reads_all(row, w) else spans._replace(first=block_step * STEP)
    x, peak, _ = row_work.work_out(row, own_spans, group, pool, lambda: meet(0), finds_peak=w.needs_peak)
    encoded, own_numbers, number_places = w.encode(x, peak)
    mosaic.store(x_smem.at[pl.ds(group * spans.size, spans.size)], lax.bitcast_convert_type(encoded, x_smem.dtype))
    threads.scatter(numbers.at[pl.ds(group * numbers_each, numbers_each)], number_places, own_numbers)
    meet(1)

    def multiply_tile(tile: Any, state: Any) -> Any:
        def multiply_step(step: Any, carry: Any) -> Any:
            total, (turn, upcoming, ahead) = carry
            slot, place = group * plan.stages + lax.rem(turn, plan.stages), own_spans.place(step * STEP)
            next_ahead = look_ahead(after((tile, step)))
            plgpu.barrier_wait(ready.at[slot])

            def release() -> None:
                plgpu.commit_smem()  # orders this slot's loads before the copy that refills it
                fetch(upcoming, slot)

            step_numbers = numbers.at[pl.ds(lax.div(place, w.group), STEP // w.group)]
            total += w.product(buffers, slot, x_smem.at[pl.ds(place, STEP)], step_numbers, ahead, release)
            return total, (turn + 1, after(upcoming), next_ahead)

        total, state = lax.fori_loop(first_step, end_step, multiply_step, (mosaic.zeros((ROW_TILE, LANES)), state))
        mosaic.store(sums.at[tile - first_tile, group], w.sum_lanes(total))
        return state

    lax.fori_loop(first_tile, end_tile, multiply_tile, (jnp.int32(0), upcoming, ahead))
    meet(2)
    for index, (scale, residual) in zip(to_finish, tile_ends, strict=True):

        @pl.when(first_tile + index < end_tile)
        def _(index: Any = index, scale: Any = scale, residual: Any = residual) -> None:
            own = (plgpu.load(sums.at[index, i], layout=mosaic.PER_ROW, optimized=False) for i in range(WARPGROUPS))
            y = functools.reduce(operator.add, own)
            y = y if scale is None else y * scale
            if residual:
                y += functools.reduce(operator.add, residual) * (part == 0).astype(jnp.float32)
            mosaic.store(out_gmem.at[part, pl.ds(first_row + (first_tile + index) * ROW_TILE, ROW_TILE)], y)
