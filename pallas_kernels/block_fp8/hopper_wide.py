"""fp8 times fp8 for many rows, on Hopper.

One block stays on each multiprocessor and works through output tiles of 128 rows. Its third warpgroup
copies A and B into a ring of slots. The other two take 64 rows each, and load their own scales. For every
128 columns of K they multiply into a fresh accumulator and scale that into a float32 sum. They take turns,
or they would fall into step and both scale while the tensor cores idle. Two blocks that work on the same
columns form a cluster, and each fetches half of B for both.

With a stack of experts, each 128 rows of A meet their own expert's rows of B, and idle tiles are left unwritten.
"""

import dataclasses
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
from jaxtyping import Array, Float, Float32

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.block_fp8.reference import BLOCK, BlockScales
from pallas_kernels.experts.stacks import TileExperts
from pallas_kernels.mosaic import Ref

MULTIPLIERS = 2
ROWS_EACH = BLOCK // MULTIPLIERS
# Tiles are taken in bands this many across, so that neighbours in time share operands in the L2 cache.
BAND = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile is 128 rows by `column_blocks` times 128 columns."""

    column_blocks: int
    cluster: int
    stages: int

    @classmethod
    def of(cls, m: int, n: int, out_dtype: DTypeLike) -> "Tiling":
        wide = n % (2 * BLOCK) == 0 and m * n // (2 * BLOCK**2) >= mosaic.multiprocessors() * 3 // 4
        return cls._filling(wide, 2 if m % (2 * BLOCK) == 0 else 1, out_dtype)

    @classmethod
    def of_experts(cls, rows_each: int, out_dtype: DTypeLike) -> "Tiling":
        """Neighbouring tiles may have different experts, so they form no cluster."""
        return cls._filling(rows_each % (2 * BLOCK) == 0, 1, out_dtype)

    @classmethod
    def _filling(cls, wide: bool, cluster: int, out_dtype: DTypeLike) -> "Tiling":
        stages = (4 if wide else 5) - (jnp.dtype(out_dtype).itemsize > 2)  # all that shared memory holds
        return cls(2 if wide else 1, cluster, stages)


def wide_matmul(
    a: Float[Array, "M K"],
    b: Float[Array, "N K"],
    scales: BlockScales,
    column_scale: Float32[Array, " N"] | None,
    out_dtype: DTypeLike,
) -> Float[Array, "M N"]:
    """`a @ b.T` with block scales, and then one for each output column. N and K are multiples of 128."""
    m = round_up(len(a), BLOCK)
    scales = scales._replace(a=pad_to(scales.a, (m, scales.a.shape[1])))
    tiling = Tiling.of(m, len(b), out_dtype)
    return tiled_product(pad_to(a, (m, a.shape[1])), b, scales, column_scale, out_dtype, tiling)[: len(a)]


@functools.partial(jax.jit, static_argnames=("out_dtype", "tiling"))
def tiled_product(
    a: Float[Array, "M K"],
    b: Float[Array, "N K"],
    scales: BlockScales,
    column_scale: Float32[Array, " N"] | None,
    out_dtype: DTypeLike,
    tiling: Tiling,
    experts: TileExperts | None = None,
) -> Float[Array, "M N"]:
    steps, stages, tile_n = a.shape[1] // BLOCK, tiling.stages, tiling.column_blocks * BLOCK
    outputs = len(b) if experts is None else experts.stacking.outputs
    tiles = (len(a) // (BLOCK * tiling.cluster), outputs // tile_n)
    pair = "pair" if tiling.cluster > 1 else None

    workers = min(mosaic.multiprocessors() // tiling.cluster, math.prod(tiles))
    # A last round that would leave most of the card idle is done in half tiles instead.
    left_over = math.prod(tiles) % workers
    halved = left_over if tiling.column_blocks == 2 and 2 * left_over <= workers else 0

    def each_tile(work: Callable[[Any, Any, int, Any], None]) -> None:
        """Call `work(first row, first column block, column blocks, steps so far)` for this block's share."""
        me = lax.axis_index("sm")

        def start(index: Any, skipped: Any, blocks: int, earlier_tiles: Any) -> None:
            row, column = plgpu.planar_snake(index, tiles, 1, BAND)
            row = row * tiling.cluster + (lax.axis_index(pair) if pair else 0)
            work(row * BLOCK, column * tiling.column_blocks + skipped, blocks, earlier_tiles * steps)

        whole = math.prod(tiles) - halved
        rounds = lax.div(whole - me + workers - 1, workers)
        pl.loop(0, rounds)(lambda i: start(i * workers + me, 0, tiling.column_blocks, i))
        if halved:
            pl.when(me < 2 * halved)(lambda: start(whole + lax.div(me, 2), lax.rem(me, 2), 1, rounds))

    def each_busy_tile(work: Callable[[Any, Any, int, Any], None], busy_gmem: Ref) -> None:
        """Row by row, which keeps an expert in the L2 cache for all of its tiles."""
        me = lax.axis_index("sm")

        @pl.loop(0, lax.div(busy_gmem[0] * tiles[1] - me + workers - 1, workers))
        def _(i: Any) -> None:
            row, column = lax.div(i * workers + me, tiles[1]), lax.rem(i * workers + me, tiles[1])
            work(row * BLOCK, column * tiling.column_blocks, tiling.column_blocks, i * steps)

    def block_fp8_matmul(a_gmem: Ref, b_gmem: Ref, s_gmem: Ref, c_gmem: Ref, e_gmem: Ref, *refs: Ref) -> None:
        busy_gmem, out_gmem, a_smem, b_smem, out_smem, ready, free, turn = refs
        role = lax.axis_index("role")
        schedule = each_tile if e_gmem is None else functools.partial(each_busy_tile, busy_gmem=busy_gmem)

        def block_of_b(first_row: Any, block: Any) -> Any:
            return block if e_gmem is None else lax.div(e_gmem.row(lax.div(first_row, BLOCK), block * BLOCK), BLOCK)

        def copy_tile(first_row: Any, first_block: Any, blocks: int, done: Any) -> None:
            rows, columns = pl.ds(first_row, BLOCK), pl.ds(block_of_b(first_row, first_block) * BLOCK, blocks * BLOCK)

            @pl.loop(0, steps)
            def _(step: Any) -> None:
                slot, depth = lax.rem(done + step, stages), pl.ds(step * BLOCK, BLOCK)
                plgpu.barrier_wait(free.at[slot])
                plgpu.copy_gmem_to_smem(a_gmem.at[rows, depth], a_smem.at[slot], ready.at[slot])
                b_slot = b_smem.at[slot, : blocks * BLOCK]
                plgpu.copy_gmem_to_smem(b_gmem.at[columns, depth], b_slot, ready.at[slot], collective_axes=pair)

        def multiply_tile(first_row: Any, first_block: Any, blocks: int, done: Any) -> None:
            mine, my_rows = pl.ds(role * ROWS_EACH, ROWS_EACH), pl.ds(first_row + role * ROWS_EACH, ROWS_EACH)

            b_block = block_of_b(first_row, first_block)

            def load_scales(step: Any) -> tuple[Float32[Array, " 64"], list[Float32[Array, ""]]]:
                a_scales = plgpu.load(s_gmem.a.at[my_rows, step], layout=mosaic.PER_ROW, optimized=False)
                return a_scales, [s_gmem.b[b_block + j, step] for j in range(blocks)]

            def add_step(step: Any, carry: Any) -> Any:
                totals, (a_scales, b_scales) = carry
                slot, updated, upcoming = lax.rem(done + step, stages), [], []
                plgpu.barrier_wait(ready.at[slot])
                for j, total in enumerate(totals):

                    def multiply(accumulator: Ref, j: int = j) -> Any:
                        plgpu.wgmma(accumulator, a_smem.at[slot, mine], b_smem.at[slot, pl.ds(j * BLOCK, BLOCK)].T)
                        plgpu.barrier_arrive(turn.at[1 - role])
                        # The next step's scales are loaded while the tensor cores work.
                        loaded = [load_scales(jnp.minimum(step + 1, steps - 1))] if j == 0 else []
                        return a_scales * b_scales[j], loaded, accumulator[...]

                    plgpu.barrier_wait(turn.at[role])
                    scale, loaded, partial = pl.run_scoped(multiply, plgpu.ACC((ROWS_EACH, BLOCK), jnp.float32))
                    upcoming += loaded
                    if j == blocks - 1:
                        plgpu.barrier_arrive(free.at[slot])
                    # Without the barrier, ptxas starts the next product early and spills registers to hold both.
                    updated.append(lax.optimization_barrier(total + partial * mosaic.along_rows(scale, BLOCK)))
                return updated, upcoming[0]

            start = [mosaic.zeros((ROWS_EACH, BLOCK))] * blocks, load_scales(0)
            totals, _ = lax.fori_loop(0, steps, add_step, start)
            for j, total in enumerate(totals):
                columns = pl.ds((first_block + j) * BLOCK, BLOCK)
                if c_gmem is not None:
                    b_rows = columns if e_gmem is None else pl.ds((b_block + j) * BLOCK, BLOCK)
                    per_column = plgpu.load(c_gmem.at[b_rows], layout=mosaic.PER_COLUMN, optimized=False)
                    total *= mosaic.along_columns(per_column, ROWS_EACH)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem[role] = total.astype(out_dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(out_smem.at[role], out_gmem.at[my_rows, columns])

        @pl.when(role == MULTIPLIERS)
        def _copy() -> None:
            plgpu.set_max_registers(24, action="decrease")
            schedule(copy_tile)
            for slot in range(stages):  # a block must outlive its partner's arrivals
                plgpu.barrier_wait(free.at[slot])

        @pl.when(role < MULTIPLIERS)
        def _multiply() -> None:
            plgpu.set_max_registers(240, action="increase")
            for slot in range(stages):
                plgpu.barrier_arrive(free.at[slot])
            pl.when(role == 1)(lambda: plgpu.barrier_arrive(turn.at[0]))
            schedule(multiply_tile)
            pl.when(role == 0)(lambda: plgpu.barrier_wait(turn.at[0]))
            plgpu.wait_smem_to_gmem(0)

    free = functools.partial(plgpu.ClusterBarrier, collective_axes=(pair,)) if pair else plgpu.Barrier
    return plgpu.kernel(
        block_fp8_matmul,
        out_type=jax.ShapeDtypeStruct((len(a), outputs), out_dtype),
        scratch_types=[
            mosaic.swizzled((stages, BLOCK, BLOCK), a.dtype),
            mosaic.swizzled((stages, tile_n, BLOCK), b.dtype),
            mosaic.swizzled((MULTIPLIERS, ROWS_EACH, BLOCK), out_dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            free(num_arrivals=MULTIPLIERS, num_barriers=stages),
            plgpu.Barrier(num_barriers=MULTIPLIERS),
        ],
        grid=(workers,),
        grid_names=("sm",),
        cluster=(tiling.cluster,) if pair else (),
        cluster_names=(pair,) if pair else (),
        num_threads=MULTIPLIERS + 1,
        thread_name="role",
        # No thread both reads and writes a buffer, and commits order the rest.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(a, b, scales, column_scale, experts, None if experts is None else experts.busy_count())
