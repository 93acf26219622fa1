"""More than 64 tokens times weights in `WordLayout`, on Hopper.

With so many tokens, a step's activations are several times the bytes of a tile of weights, so a block's two warpgroups
share them. One block stays on each multiprocessor and works through bands of 128 weight rows, for up to 256 tokens at a
time. Each warpgroup has 64 of the rows. It fetches those itself, and widens them in registers as wgmma's wide operand
while the other multiplies. The first also keeps the ring of activations filled.

A second stage of weights loses 2% at 128 tokens, and shorter turns lose more. With a gate's rows in one warpgroup and
those that it multiplies in the other, a layer gains 1.5% at 8 tokens, and loses 2% at 128. At 2048 the
exchange leaves room only for shorter turns, and loses over 15%.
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

from pallas_kernels.arrays.basics import ceil_div, round_up
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.split_k import FEW_TOKENS, MOST_TOKENS, Plan
from pallas_kernels.linear.sm80 import word_tile
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP
from pallas_kernels.linear.sm80.word_product import store_factors, times_factors
from pallas_kernels.target import Target

TILES = 2
# With more, widening the matrix once for cuBLAS costs less than widening it for each 256.
MOST_TOKENS_IN_ALL = 2048
MOST_STAGES = 3
# A step takes as long as it would with so many more tokens and no widening.
WIDENING_TOKENS = 48


def suits(tokens: int, w: QuantizedArray) -> bool:
    """Codes that are looked up, or that leave little shared memory for activations, are worth half as many tokens."""
    is_dear = w.encoding.table is not None or w.scheme.bits > 6
    return FEW_TOKENS < tokens <= MOST_TOKENS_IN_ALL // (2 if is_dear else 1)


def band_plan(tokens: int, w: QuantizedArray, target: Target) -> Plan:
    steps, rows, _ = w.planes[0].shape
    bands = ceil_div(rows, TILES * ROW_TILE)
    narrow, tiles = Plan.of(tokens, bands * ROW_TILE, steps, target), ceil_div(tokens, 2 * MOST_TOKENS)
    wide = Plan(round_up(ceil_div(tokens, tiles), 8), tiles, splits=1, stages=0)

    def cost(plan: Plan) -> float:
        waves = ceil_div(bands * plan.token_tiles * plan.splits, target.multiprocessors)
        return waves * (plan.tokens + WIDENING_TOKENS) / plan.splits

    plan, room = min(narrow, wide, key=cost), mosaic.SHARED_BYTES - mosaic.bytes_of(word_tile.buffers(w, TILES))
    return dataclasses.replace(plan, stages=min(room // (2 * plan.tokens * _slot_width(plan)), MOST_STAGES))


def _slot_width(plan: Plan) -> int:
    """The columns of activations in a slot, which is also what a warpgroup multiplies in one turn."""
    return STEP if plan.tokens <= MOST_TOKENS else STEP // 2


@functools.partial(jax.jit, static_argnames=("plan", "out_dtype", "target"))
def band_product(
    x: Float[Array, "M K"],
    w: QuantizedArray,
    plan: Plan,
    out_dtype: DTypeLike,
    target: Target,
    squares: Float32[Array, "pieces M"] | None = None,
) -> Float[Array, "splits M N"]:
    """With one tile of tokens, each product can be divided by the root of the sum of its `squares`."""
    steps, rows, _ = w.planes[0].shape
    w_buffers, tiles, width = word_tile.buffers(w, TILES), rows // ROW_TILE, _slot_width(plan)
    jobs, pieces = ceil_div(tiles, TILES) * plan.token_tiles, STEP // width
    workers = min(jobs, max(1, target.multiprocessors // plan.splits))

    def word_matmul(x_gmem: Ref, w_gmem: Ref, squares_gmem: Ref, out_gmem: Ref, *scratch: Ref) -> None:
        x_smem, w_smem, x_ready, x_free, w_ready, turn, factors = scratch
        role, part, me = lax.axis_index("role"), lax.axis_index("split"), lax.axis_index("worker")
        turns, my_jobs = mosaic.Turns(turn, role, TILES), lax.div(jobs - me + workers - 1, workers)
        first, count = streaming.share(steps, part, plan.splits) if plan.splits > 1 else (0, steps)
        # Steps, and the pieces of their activations, are counted through all of the block's jobs.
        all_steps, all_pieces = my_jobs * count, my_jobs * count * pieces

        def locate(job: Any) -> tuple[Any, Any]:
            """This warpgroup's tile, and the tokens. Neighbours in time share weights in the L2 cache."""
            band, own = lax.div(job * workers + me, plan.token_tiles), lax.rem(job * workers + me, plan.token_tiles)
            return band * TILES + role, pl.ds(own * plan.tokens, plan.tokens)

        def fetch_w(index: Any) -> None:
            tile = jnp.minimum(locate(lax.div(index, count))[0], tiles - 1)
            with read_once(plan.token_tiles == 1):
                word_tile.fetch(w_gmem, w_smem, tile, first + lax.rem(index, count), role, w_ready.at[role])

        def fetch_x(index: Any) -> None:
            (_, tokens), slot = locate(lax.div(index, count * pieces)), lax.rem(index, plan.stages)
            columns = pl.ds((first * pieces + lax.rem(index, count * pieces)) * width, width)
            plgpu.copy_gmem_to_smem(x_gmem.at[tokens, columns], x_smem.at[slot], x_ready.at[slot])

        def multiply(total: Ref, values: Float[Array, "64 width"], index: Any) -> None:
            slot = lax.rem(index, plan.stages)
            values = lax.optimization_barrier(values)  # widened before the turn, as far as ptxas allows
            plgpu.barrier_wait(x_ready.at[slot])
            turns.wait()
            plgpu.wgmma(total, values, x_smem.at[slot].T)
            turns.hand_on()

            @pl.when((role == 0) & (index > 0) & (index - 1 + plan.stages < all_pieces))
            def _() -> None:  # the other's turn at the piece before has just ended
                plgpu.barrier_wait(x_free.at[lax.rem(index - 1, plan.stages)])
                fetch_x(index - 1 + plan.stages)

            plgpu.wgmma_wait(0)
            pl.when(index + plan.stages < all_pieces)(lambda: plgpu.barrier_arrive(x_free.at[slot]))

        def run_job(job: Any) -> None:
            shrunk_by = word_tile.shrinkage(w, x.dtype)

            def accumulate(total: Ref) -> Float32[Array, "64 tokens"]:
                @pl.loop(0, count)
                def _(step: Any) -> None:
                    index = job * count + step
                    plgpu.barrier_wait(w_ready.at[role])
                    values = word_tile.values(word_tile.in_slot(w_gmem, w_smem, role), x.dtype, target, shrunk_by)
                    plgpu.commit_smem()  # orders the tile's loads before the copy that replaces it
                    pl.when(index + 1 < all_steps)(lambda: fetch_w(index + 1))
                    for piece in range(pieces):
                        multiply(total, values[:, piece * width : (piece + 1) * width], index * pieces + piece)

                return total[...]

            total = pl.run_scoped(accumulate, plgpu.ACC((ROW_TILE, plan.tokens), jnp.float32)) * shrunk_by
            total = total if squares is None else times_factors(total, factors.at[role])
            tile, tokens = locate(job)

            @pl.when(tile < tiles)
            def _() -> None:
                own = out_gmem.at[part, tokens, pl.ds(tile * ROW_TILE, ROW_TILE)]
                mosaic.store(own.T, mosaic.transposed(total.astype(out_dtype)))

        fetch_w(jnp.int32(0))
        pl.when(role == 0)(lambda: pl.loop(0, jnp.minimum(all_pieces, plan.stages))(fetch_x))
        if squares is not None:
            store_factors(factors.at[role], squares_gmem)
        with turns.taken():
            pl.loop(0, my_jobs)(run_job)

    return plgpu.kernel(
        word_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, len(x), rows), out_dtype),
        scratch_types=[
            mosaic.swizzled((plan.stages, plan.tokens, width), x.dtype),
            w_buffers,
            plgpu.Barrier(num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=TILES, num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=len(w_buffers), num_barriers=TILES),
            plgpu.Barrier(num_barriers=TILES),
            None if squares is None else plgpu.SMEM((TILES, plan.tokens), jnp.float32),
        ],
        grid=(plan.splits, workers),
        grid_names=("split", "worker"),
        num_threads=TILES,
        thread_name="role",
        # Threads only read shared memory, and commit before each refill.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(x, w, squares)
