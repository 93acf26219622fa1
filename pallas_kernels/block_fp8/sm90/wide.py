"""8-bit codes times 8-bit codes for many rows, on Hopper.

One block stays on each multiprocessor and works through output tiles. Its last warpgroup copies A and B into a ring of
slots. The others, one or two, take 64 rows each, and load their own scales. For every 128 columns of K they multiply,
in turn, into a fresh accumulator, and scale that into a float32 sum, or for int8 an exact one. Two blocks that work on
the same columns may form a cluster, and then each fetches half of B for both.

With a stack of experts, each 128 rows of A meet their own expert's rows of B, and idle tiles are left unwritten.

With 4096 rows the card's power is the limit. It does not help to fetch scales 2 to 8 steps ahead, or to use named
barriers, narrower bands of tiles or no clusters. Taking A from registers loses 15%, and multiplying out of turn 20%.
With up to 128 rows it does not help to prefetch into the L2 cache, start each block at a different column or change
the count of stages, and sharing A within a cluster loses 1 to 3%.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.block_fp8.reference import BLOCK, BlockScales, OuterScales
from pallas_kernels.block_fp8.sm90.scales import TileScales, Totals, padded_for_runs
from pallas_kernels.block_fp8.sm90.tiling import ROWS_EACH, Round, Tile, Tiling, dense_rounds, expert_rounds
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.split_k import sum_splits
from pallas_kernels.target import Target


def wide_matmul(
    a: Float[Array, "M K"],
    b: Float[Array, "N K"],
    scales: BlockScales | None,
    outer: OuterScales,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "M N"]:
    """`a @ b.T` with block scales, and then the `outer` ones. N and K are multiples of 128."""
    tiling = Tiling.of(len(a), len(b), b.shape[1], out_dtype, target)
    m = round_up(len(a), tiling.rows)
    scales = scales and scales._replace(a=pad_to(scales.a, (m, scales.a.shape[1])))
    outer = outer._replace(rows=None if outer.rows is None else pad_to(outer.rows, (m,)))
    dtype = out_dtype if tiling.splits == 1 else jnp.float32
    partial = tiled_product(pad_to(a, (m, a.shape[1])), b, scales, outer, dtype, tiling, target)
    return sum_splits(partial.reshape(tiling.splits, m, -1), len(a), len(b)).astype(out_dtype)


@functools.partial(jax.jit, static_argnames=("out_dtype", "tiling", "target"))
def tiled_product(
    a: Float[Array, "M K"],
    b: Float[Array, "N K"],
    scales: BlockScales | None,
    outer: OuterScales,
    out_dtype: DTypeLike,
    tiling: Tiling,
    target: Target,
    experts: TileExperts | None = None,
) -> Float[Array, "splits*M N"]:
    steps, stages, multipliers = tiling.steps, tiling.stages, tiling.rows // ROWS_EACH
    outputs = len(b) if experts is None else experts.stacking.outputs
    workers = min(target.multiprocessors // tiling.cluster, math.prod(tiling.clusters(len(a), outputs)))
    pair, piece = "pair" if tiling.cluster > 1 else None, min(tiling.columns, BLOCK)
    scales = padded_for_runs(scales) if scales is not None and piece < BLOCK else scales
    sum_dtype = jnp.int32 if a.dtype == jnp.int8 else jnp.float32

    def block_fp8_matmul(a_gmem: Ref, b_gmem: Ref, s_gmem: Ref, o_gmem: Ref, e_gmem: Ref, *refs: Ref) -> None:
        busy_gmem, out_gmem, a_smem, b_smem, out_smem, ready, free, turn = refs
        role, me = lax.axis_index("role"), lax.axis_index("sm")
        turns = mosaic.Turns(turn, role, multipliers)

        def each_tile(work: Callable[[Tile, int, Any], None]) -> None:
            """Call `work(tile, its columns, steps so far)` for this block's share."""

            def run(own: Round, earlier: Any) -> None:
                pl.loop(0, own.count)(lambda index: work(own.locate(index), own.columns, (earlier + index) * steps))

            if e_gmem is None:
                rounds = dense_rounds(tiling, len(a), outputs, me, workers, lax.axis_index(pair) if pair else 0)
            else:
                rounds = expert_rounds(tiling, e_gmem, busy_gmem[0], me, workers)
            for index, own in enumerate(rounds):
                run(own, sum(earlier.count for earlier in rounds[:index]))

        def copy_tile(tile: Tile, columns: int, done: Any) -> None:
            a_rows, b_rows = a_gmem.at[pl.ds(tile.row, tiling.rows)], b_gmem.at[pl.ds(tile.b_row, columns)]

            @pl.loop(0, steps, step=tiling.burst)
            def _(first: Any) -> None:
                slots = [lax.rem(done + first + i, stages) for i in range(tiling.burst)]
                depths = [pl.ds((tile.part * steps + first + i) * BLOCK, BLOCK) for i in range(tiling.burst)]
                for slot in slots:
                    plgpu.barrier_wait(free.at[slot])
                for slot, depth in zip(slots, depths, strict=True):
                    b_slot = b_smem.at[slot, :columns]
                    with read_once(len(a) == tiling.rows):
                        plgpu.copy_gmem_to_smem(b_rows.at[:, depth], b_slot, ready.at[slot], collective_axes=pair)
                for slot, depth in zip(slots, depths, strict=True):
                    plgpu.copy_gmem_to_smem(a_rows.at[:, depth], a_smem.at[slot], ready.at[slot])

        def multiply_tile(tile: Tile, columns: int, done: Any) -> None:
            def add_step(step: Any, totals: Totals, scale: Callable[[int], Any]) -> tuple[Totals, list[Any]]:
                slot, updated, loaded = lax.rem(done + step, stages), [], []
                plgpu.barrier_wait(ready.at[slot])
                for j, total in enumerate(totals):

                    def multiply(accumulator: Ref, j: int = j) -> Any:
                        mine = a_smem.at[slot, pl.ds(role * ROWS_EACH, ROWS_EACH)]
                        plgpu.wgmma(accumulator, mine, b_smem.at[slot, pl.ds(j * piece, piece)].T)
                        turns.hand_on()
                        return *scale(j), accumulator[...]

                    turns.wait()
                    factor, more, partial = pl.run_scoped(multiply, plgpu.ACC((ROWS_EACH, piece), sum_dtype))
                    loaded += more
                    if j == len(totals) - 1:
                        plgpu.barrier_arrive(free.at[slot])
                    total += partial if factor is None else partial * mosaic.along_rows(factor, piece)
                    # Without the barrier, ptxas starts the next product early and spills registers to hold both.
                    updated.append(lax.optimization_barrier(total))
                return updated, loaded

            rows = pl.ds(tile.row + role * ROWS_EACH, ROWS_EACH)
            totals = [mosaic.zeros((ROWS_EACH, piece), sum_dtype)] * (columns // piece)
            if s_gmem is None:
                totals = lax.fori_loop(0, steps, lambda step, own: add_step(step, own, lambda _: (None, []))[0], totals)
            else:
                own = TileScales(s_gmem, rows, lax.div(tile.b_row, BLOCK), tile.part * steps, steps)
                totals = (own.in_runs if piece < BLOCK else own.step_by_step)(add_step, totals)
            store(tile, rows, totals)

        def store(tile: Tile, rows: Any, totals: Totals) -> None:
            def load(ref: Ref, own: Any, layout: Any, spread: Callable[..., Any], count: int) -> Any:
                if ref.shape == (1,):
                    return ref[0].astype(jnp.float32)
                return spread(plgpu.load(ref.at[own], layout=layout, optimized=False).astype(jnp.float32), count)

            factors = [] if o_gmem.rows is None else [load(o_gmem.rows, rows, mosaic.PER_ROW, mosaic.along_rows, piece)]
            for j, total in enumerate(totals):
                columns = pl.ds(tile.b_row + j * piece, piece)
                total = functools.reduce(jnp.multiply, factors, total.astype(jnp.float32))
                if o_gmem.columns is not None:
                    total *= load(o_gmem.columns, columns, mosaic.PER_COLUMN, mosaic.along_columns, ROWS_EACH)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem[role] = total.astype(out_dtype)
                plgpu.commit_smem()
                place = pl.ds(tile.part * len(a) + rows.start, ROWS_EACH), pl.ds(tile.column + j * piece, piece)
                plgpu.copy_smem_to_gmem(out_smem.at[role], out_gmem.at[place])

        @pl.when(role == multipliers)
        def _copy() -> None:
            if multipliers > 1:
                plgpu.set_max_registers(24, action="decrease")
            each_tile(copy_tile)
            for slot in range(stages):  # a block must outlive its partner's arrivals
                plgpu.barrier_wait(free.at[slot])

        @pl.when(role < multipliers)
        def _multiply() -> None:
            if multipliers > 1:
                plgpu.set_max_registers(240, action="increase")
            for slot in range(stages):
                plgpu.barrier_arrive(free.at[slot])
            with turns.taken():
                each_tile(multiply_tile)
            plgpu.wait_smem_to_gmem(0)

    free = functools.partial(plgpu.ClusterBarrier, collective_axes=(pair,)) if pair else plgpu.Barrier
    return plgpu.kernel(
        block_fp8_matmul,
        out_type=jax.ShapeDtypeStruct((tiling.splits * len(a), outputs), out_dtype),
        scratch_types=[
            mosaic.swizzled((stages, tiling.rows, BLOCK), a.dtype),
            mosaic.swizzled((stages, tiling.columns, BLOCK), b.dtype),
            mosaic.swizzled((multipliers, ROWS_EACH, piece), out_dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            free(num_arrivals=multipliers, num_barriers=stages),
            plgpu.Barrier(num_barriers=multipliers),
        ],
        grid=(workers,),
        grid_names=("sm",),
        cluster=(tiling.cluster,) if pair else (),
        cluster_names=(pair,) if pair else (),
        num_threads=multipliers + 1,
        thread_name="role",
        # No thread both reads and writes a buffer, and commits order the rest.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(a, b, scales, outer, experts, None if experts is None else experts.busy_count())
