"""One token times a packed matrix, on Hopper.

A block is four warpgroups, and has a multiprocessor to itself. It takes some tiles of 64 weight rows, over a share of
K that the warpgroups divide. Each starts fetching its own weights at once. While those travel, all four work out the
row and leave it in shared memory. Each then streams its steps of every tile, and at the end they add their sums to
each other's and to the residual.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels import mosaic
from pallas_kernels.arrays import ceil_div
from pallas_kernels.matmul.word_layout import LANES, ROW_TILE, STEP
from pallas_kernels.mosaic import Ref
from pallas_kernels.vector import hopper_row, threads
from pallas_kernels.vector.hopper_bytes import ByteTiles
from pallas_kernels.vector.hopper_words import WordTiles
from pallas_kernels.vector.plan import WARPGROUPS, Plan
from pallas_kernels.vector.row import Row, Terms

Tiles = WordTiles | ByteTiles
Cursor = tuple[Any, Any]  # a tile and a step

# Of a block's 227 kB, less what barriers and alignment take.
SHARED_BYTES = 219 * 1024


def plan_for(row: Row, tiles: Tiles, rows: int) -> Plan:
    def fits(plan: Plan) -> bool:
        buffers = jax.tree.leaves(_buffers(row, tiles, plan))
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in buffers) <= SHARED_BYTES

    return next(filter(fits, Plan.choices(rows // ROW_TILE, row.width // STEP, mosaic.multiprocessors())))


def _reads_all(row: Row, tiles: Tiles) -> bool:
    return row.gain is not None or tiles.needs_peak


def _spans(row: Row, tiles: Tiles, plan: Plan) -> hopper_row.Spans:
    return hopper_row.Spans.over(row.width if _reads_all(row, tiles) else plan.steps * STEP, row.width)


def _buffers(row: Row, tiles: Tiles, plan: Plan) -> list[Ref]:
    columns = WARPGROUPS * _spans(row, tiles, plan).size
    return [
        tiles.buffers(WARPGROUPS * plan.stages),
        mosaic.swizzled((2 * WARPGROUPS, LANES, STEP), tiles.dtype),
        plgpu.SMEM((columns,), jnp.dtype(f"int{8 * tiles.dtype.itemsize}")),
        plgpu.SMEM((columns // tiles.group,), jnp.float32),
        plgpu.SMEM(hopper_row.POOL_SHAPE, jnp.float32),
        plgpu.SMEM((plan.tiles, WARPGROUPS, ROW_TILE), jnp.float32),
    ]


@functools.partial(jax.jit, static_argnames=("rows", "plan"))
def vector_product(
    row: Row, tiles: Tiles, row_scale: Float[Array, " rows"] | None, onto: Terms | None, rows: int, plan: Plan
) -> Float32[Array, "splits rows"]:
    all_tiles, all_steps = rows // ROW_TILE, row.width // STEP
    spans = _spans(row, tiles, plan)
    numbers_each = spans.size // tiles.group

    def vector_matmul(row: Row, w: Any, scale_gmem: Ref, onto_gmem: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        buffers, operands, x_smem, numbers, pool, sums, ready, meetings = scratch
        part, group = lax.axis_index("split"), lax.axis_index("group")
        first_tile = lax.axis_index("rows") * plan.tiles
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
            plgpu.commit_smem()
            plgpu.barrier_arrive(meetings.at[which])
            plgpu.barrier_wait(meetings.at[which])

        def rows_of(ref: Ref, tile: Any) -> Float32[Array, " 64"]:
            own = ref.at[pl.ds(jnp.minimum(tile, all_tiles - 1) * ROW_TILE, ROW_TILE)]
            return plgpu.load(own, layout=mosaic.PER_ROW, optimized=False).astype(jnp.float32)

        def ends(tile: Any) -> tuple[Any, Any]:
            """A tile's scale and residual. They are loaded first, since nothing would hide that wait at the end."""
            scale = None if scale_gmem is None else rows_of(scale_gmem, tile)
            return scale, [] if onto_gmem is None else [rows_of(onto_gmem.at[i], tile) for i in range(len(onto_gmem))]

        def fill(slot: Any, cursor: Cursor) -> Cursor:
            fetch(cursor, group * plan.stages + slot)
            return after(cursor)

        upcoming = lax.fori_loop(0, plan.stages, fill, (first_tile, first_step))
        to_finish = [turn * WARPGROUPS + group for turn in range(ceil_div(plan.tiles, WARPGROUPS))]
        tile_ends, ahead = [ends(first_tile + index) for index in to_finish], look_ahead((first_tile, first_step))

        for side in range(2):
            w.clear(operands.at[2 * group + side])
        own_spans = spans if _reads_all(row, tiles) else spans._replace(first=block_step * STEP)
        x, peak = hopper_row.work_out(row, own_spans, group, pool, lambda: meet(0), finds_peak=w.needs_peak)
        encoded, own_numbers, number_places = w.encode(x, peak)
        mosaic.store(x_smem.at[pl.ds(group * spans.size, spans.size)], lax.bitcast_convert_type(encoded, x_smem.dtype))
        threads.scatter(numbers.at[pl.ds(group * numbers_each, numbers_each)], number_places, own_numbers)
        meet(1)
        places = w.places()

        def multiply_tile(tile: Any, state: Any) -> Any:
            def multiply_step(step: Any, carry: Any) -> Any:
                total, (turn, upcoming, ahead) = carry
                slot, place = group * plan.stages + lax.rem(turn, plan.stages), own_spans.place(step * STEP)
                # A warp may still be multiplying by the last step's operand, so there are two.
                operand, next_ahead = operands.at[2 * group + (turn & 1)], look_ahead(after((tile, step)))
                threads.scatter_rows(operand, *places, threads.load(x_smem.at[pl.ds(place, STEP)]))
                plgpu.barrier_wait(ready.at[slot])

                def release() -> None:
                    plgpu.commit_smem()  # orders this slot's loads before the copy that refills it
                    fetch(upcoming, slot)

                step_numbers = numbers.at[pl.ds(lax.div(place, w.group), STEP // w.group)]
                total += w.product(buffers, slot, operand, step_numbers, ahead, release)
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
                mosaic.store(out_gmem.at[part, pl.ds((first_tile + index) * ROW_TILE, ROW_TILE)], y)

    return plgpu.kernel(
        vector_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, rows), jnp.float32),
        scratch_types=[
            *_buffers(row, tiles, plan),
            plgpu.Barrier(num_arrivals=tiles.copies, num_barriers=WARPGROUPS * plan.stages),
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=3),
        ],
        grid=(plan.splits, ceil_div(all_tiles, plan.tiles)),
        grid_names=("split", "rows"),
        num_threads=WARPGROUPS,
        thread_name="group",
        # Meetings and commits order every access.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(row, tiles, row_scale, onto)
