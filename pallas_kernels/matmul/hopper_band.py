"""More than 64 tokens times weights in `WordLayout`, on Hopper.

With so many tokens, a step's activations are several times the bytes of a tile of weights, so a block's two warpgroups
share them. Each has 64 weight rows of the block's band. It fetches those itself, and widens them in registers as
wgmma's wide operand while the other multiplies. The first also keeps the ring of activations filled.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels import mosaic
from pallas_kernels.arrays import ceil_div
from pallas_kernels.matmul import word_tile
from pallas_kernels.matmul.word_layout import ROW_TILE, STEP
from pallas_kernels.mosaic import Ref
from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.split_k import Plan

TILES = 2
# With fewer, several of the streamed kernel's blocks share a multiprocessor, and that is as quick.
FEWEST_TOKENS = 65
MOST_STAGES = 3


def band_plan(tokens: int, w: QuantizedArray) -> Plan:
    steps, rows, _ = w.planes[0].shape
    plan = Plan.of(tokens, ceil_div(rows, TILES * ROW_TILE) * ROW_TILE, steps)
    room = mosaic.SHARED_BYTES - mosaic.bytes_of(word_tile.buffers(w, TILES))
    return dataclasses.replace(plan, stages=min(room // (2 * plan.tokens * STEP), MOST_STAGES))


@functools.partial(jax.jit, static_argnames=("plan", "out_dtype"))
def band_product(
    x: Float[Array, "M K"], w: QuantizedArray, plan: Plan, out_dtype: DTypeLike
) -> Float[Array, "splits M N"]:
    steps, rows, _ = w.planes[0].shape
    w_buffers, tiles = word_tile.buffers(w, TILES), rows // ROW_TILE

    def word_matmul(x_gmem: Ref, w_gmem: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        x_smem, w_smem, x_ready, x_free, w_ready, turn = scratch
        role, part = lax.axis_index("role"), lax.axis_index("split")
        tile, turns = lax.axis_index("band") * TILES + role, mosaic.Turns(turn, role, TILES)
        my_tokens = pl.ds(lax.axis_index("tokens") * plan.tokens, plan.tokens)
        first, count = mosaic.share(steps, part, plan.splits)

        def fetch_w(index: Any) -> None:
            word_tile.fetch(w_gmem, w_smem, jnp.minimum(tile, tiles - 1), first + index, role, w_ready.at[role])

        def fetch_x(index: Any) -> None:
            slot, columns = lax.rem(index, plan.stages), pl.ds((first + index) * STEP, STEP)
            plgpu.copy_gmem_to_smem(x_gmem.at[my_tokens, columns], x_smem.at[slot], x_ready.at[slot])

        def accumulate(total: Ref) -> Float32[Array, "64 tokens"]:
            @pl.loop(0, count)
            def _(index: Any) -> None:
                slot = lax.rem(index, plan.stages)
                plgpu.barrier_wait(w_ready.at[role])
                values = word_tile.values(w_gmem, w_smem, role, x.dtype)
                plgpu.commit_smem()  # orders the tile's loads before the copy that replaces it
                pl.when(index + 1 < count)(lambda: fetch_w(index + 1))
                plgpu.barrier_wait(x_ready.at[slot])
                values = lax.optimization_barrier(values)  # widened before the turn, not in it
                turns.wait()
                plgpu.wgmma(total, values, x_smem.at[slot].T)
                turns.hand_on()

                @pl.when((role == 0) & (index > 0) & (index - 1 + plan.stages < count))
                def _() -> None:  # the other's turn at the step before has just ended
                    plgpu.barrier_wait(x_free.at[lax.rem(index - 1, plan.stages)])
                    fetch_x(index - 1 + plan.stages)

                plgpu.wgmma_wait(0)
                pl.when(index + plan.stages < count)(lambda: plgpu.barrier_arrive(x_free.at[slot]))

            return total[...]

        fetch_w(0)
        pl.when(role == 0)(lambda: pl.loop(0, jnp.minimum(count, plan.stages))(fetch_x))
        with turns.taken():
            total = pl.run_scoped(accumulate, plgpu.ACC((ROW_TILE, plan.tokens), jnp.float32))

        @pl.when(tile < tiles)
        def _() -> None:
            own = out_gmem.at[part, my_tokens, pl.ds(tile * ROW_TILE, ROW_TILE)]
            mosaic.store(own.T, mosaic.transposed(total.astype(out_dtype)))

    return plgpu.kernel(
        word_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, len(x), rows), out_dtype),
        scratch_types=[
            mosaic.swizzled((plan.stages, plan.tokens, STEP), x.dtype),
            w_buffers,
            plgpu.Barrier(num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=TILES, num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=len(w_buffers), num_barriers=TILES),
            plgpu.Barrier(num_barriers=TILES),
        ],
        grid=(plan.splits, ceil_div(tiles, TILES), plan.token_tiles),
        grid_names=("split", "band", "tokens"),
        num_threads=TILES,
        thread_name="role",
        # Threads only read shared memory, and commit before each refill.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(x, w)
