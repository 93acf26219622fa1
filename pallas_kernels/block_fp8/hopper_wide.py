"""fp8 times fp8 for many rows, on Hopper.

One block stays on each multiprocessor and works through output tiles of 128 rows. Its third warpgroup
copies A, B and A's scales into a ring of slots. The other two take 64 rows each: for every 128 columns of
K they multiply into a fresh accumulator and scale that into a float32 sum, each while the other has the
tensor cores. Two blocks that work on the same columns form a cluster, and each fetches half of B for both.
"""

import dataclasses
import functools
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
from pallas_kernels.mosaic import Ref

MULTIPLIERS = 2
ROWS_EACH = BLOCK // MULTIPLIERS


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile is 128 rows by `column_blocks` times 128 columns. `band` tiles across are worked on at a time."""

    column_blocks: int
    cluster: int
    stages: int
    band: int = 8

    @classmethod
    def of(cls, m: int, n: int, out_dtype: DTypeLike) -> "Tiling":
        wide = n % (2 * BLOCK) == 0 and m * n // (2 * BLOCK**2) >= mosaic.multiprocessors() * 3 // 4
        stages = (4 if wide else 5) - (jnp.dtype(out_dtype).itemsize > 2)  # all that shared memory holds
        return cls(2 if wide else 1, 2 if m % (2 * BLOCK) == 0 else 1, stages)


def wide_matmul(
    a: Float[Array, "M K"],
    b: Float[Array, "N K"],
    scales: BlockScales,
    column_scale: Float32[Array, " N"] | None,
    out_dtype: DTypeLike,
) -> Float[Array, "M N"]:
    """`a @ b.T` with block scales, and then one for each output column. N and K are multiples of 128."""
    m = round_up(len(a), BLOCK)
    scales = scales._replace(a=pad_to(scales.a, (m,)))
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
) -> Float[Array, "M N"]:
    steps, stages, tile_n = a.shape[1] // BLOCK, tiling.stages, tiling.column_blocks * BLOCK
    tiles = (len(a) // (BLOCK * tiling.cluster), len(b) // tile_n)
    pair = "pair" if tiling.cluster > 1 else None

    def each_tile(work: Callable[[Any, Any, Any], None]) -> None:
        @plgpu.nd_loop((tiles[0] * tiles[1],), collective_axes="sm")
        def _(info: Any) -> None:
            row, column = plgpu.planar_snake(info.index[0], tiles, 1, tiling.band)
            row = row * tiling.cluster + (lax.axis_index(pair) if pair else 0)
            work(row * BLOCK, column * tiling.column_blocks, info.local_index * steps)

    def block_fp8_matmul(a_gmem: Ref, b_gmem: Ref, s_gmem: Ref, c_gmem: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        a_smem, b_smem, s_smem, out_smem, ready, free = scratch
        role = lax.axis_index("role")

        def copy_tile(first_row: Any, first_block: Any, done: Any) -> None:
            rows, columns = pl.ds(first_row, BLOCK), pl.ds(first_block * BLOCK, tile_n)

            @pl.loop(0, steps)
            def _(step: Any) -> None:
                slot, depth = lax.rem(done + step, stages), pl.ds(step * BLOCK, BLOCK)
                plgpu.barrier_wait(free.at[slot])
                plgpu.copy_gmem_to_smem(a_gmem.at[rows, depth], a_smem.at[slot], ready.at[slot])
                plgpu.copy_gmem_to_smem(
                    b_gmem.at[columns, depth], b_smem.at[slot], ready.at[slot], collective_axes=pair
                )
                plgpu.copy_gmem_to_smem(s_gmem.a.at[step, rows], s_smem.at[slot], ready.at[slot])

        def multiply_tile(first_row: Any, first_block: Any, done: Any) -> None:
            mine = pl.ds(role * ROWS_EACH, ROWS_EACH)

            def add_step(step: Any, totals: list[Float32[Array, "64 128"]]) -> list[Float32[Array, "64 128"]]:
                slot = lax.rem(done + step, stages)
                b_scales = [s_gmem.b[first_block + j, step] for j in range(len(totals))]
                plgpu.barrier_wait(ready.at[slot])
                a_scales = plgpu.load(s_smem.at[slot, mine], layout=mosaic.PER_ROW)
                updated = []
                for j, total in enumerate(totals):
                    last = j == len(totals) - 1
                    # The commit orders the load of the scales before the copy that refills the slot.
                    meanwhile = plgpu.commit_smem if last else lambda: None
                    partial = mosaic.multiply(
                        a_smem.at[slot, mine], b_smem.at[slot, pl.ds(j * BLOCK, BLOCK)].T, meanwhile
                    )
                    if last:
                        plgpu.barrier_arrive(free.at[slot])
                    updated.append(total + partial * mosaic.along_rows(a_scales * b_scales[j], BLOCK))
                return updated

            totals = lax.fori_loop(0, steps, add_step, [mosaic.zeros((ROWS_EACH, BLOCK))] * tiling.column_blocks)
            for j, total in enumerate(totals):
                columns = pl.ds((first_block + j) * BLOCK, BLOCK)
                if c_gmem is not None:
                    per_column = plgpu.load(c_gmem.at[columns], layout=mosaic.PER_COLUMN, optimized=False)
                    total *= mosaic.along_columns(per_column, ROWS_EACH)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem[role] = total.astype(out_dtype)
                plgpu.commit_smem()
                target = out_gmem.at[pl.ds(first_row + role * ROWS_EACH, ROWS_EACH), columns]
                plgpu.copy_smem_to_gmem(out_smem.at[role], target)

        @pl.when(role == MULTIPLIERS)
        def _copy() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_tile(copy_tile)
            for slot in range(stages):  # a block must outlive its partner's arrivals
                plgpu.barrier_wait(free.at[slot])

        @pl.when(role < MULTIPLIERS)
        def _multiply() -> None:
            plgpu.set_max_registers(232, action="increase")
            for slot in range(stages):
                plgpu.barrier_arrive(free.at[slot])
            each_tile(multiply_tile)
            plgpu.wait_smem_to_gmem(0)

    free = functools.partial(plgpu.ClusterBarrier, collective_axes=(pair,)) if pair else plgpu.Barrier
    return plgpu.kernel(
        block_fp8_matmul,
        out_type=jax.ShapeDtypeStruct((len(a), len(b)), out_dtype),
        scratch_types=[
            mosaic.swizzled((stages, BLOCK, BLOCK), a.dtype),
            mosaic.swizzled((stages, tile_n, BLOCK), b.dtype),
            plgpu.SMEM((stages, BLOCK), jnp.float32),
            mosaic.swizzled((MULTIPLIERS, ROWS_EACH, BLOCK), out_dtype),
            plgpu.Barrier(num_arrivals=3, num_barriers=stages),
            free(num_arrivals=MULTIPLIERS, num_barriers=stages),
        ],
        grid=(min(mosaic.multiprocessors() // tiling.cluster, tiles[0] * tiles[1]),),
        grid_names=("sm",),
        cluster=(tiling.cluster,) if pair else (),
        cluster_names=(pair,) if pair else (),
        num_threads=MULTIPLIERS + 1,
        thread_name="role",
        # No thread both reads and writes a buffer, and commits order the rest.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(a, b, scales, column_scale)
