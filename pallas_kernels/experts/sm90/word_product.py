"""Tiles of 128 rows of 16-bit activations times a stack in `WordLayout` or `FoldedLayout`, on Hopper.

One block stays on each multiprocessor and works through the busy tiles, 128 weight rows at a time. Its third warpgroup
copies into a ring of slots. The other two widen 64 weight rows each, and multiply them by the same activations. A
folded last step needs other activations for each, so it comes twice.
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
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import ceil_div
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.experts.dispatch import LARGEST_TILE
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80 import word_tile
from pallas_kernels.linear.sm80.folded_layout import Folding
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP
from pallas_kernels.linear.sm80.word_product import locate
from pallas_kernels.target import Target

MULTIPLIERS = 2
STAGES = 2
# Results leave this many tokens at a time, which is what shared memory has room for.
STORED_TOKENS = 64
# The wide kernel's slots have room for this many bytes of each weight row's step.
MOST_STEP_BYTES = 320


def suits(size: int, w: QuantizedArray) -> bool:
    is_small = w.nbytes <= MOST_STEP_BYTES * math.prod(w.planes[0].shape[:2])
    return size == LARGEST_TILE and is_small


@functools.partial(jax.jit, static_argnames=("folding", "target"))
def tiled_product(
    x: Float[Array, "rows K"],
    w: QuantizedArray,
    row_scale: Float32[Array, " stacked"] | None,
    experts: TileExperts,
    folding: Folding | None,
    target: Target,
) -> Float[Array, "rows N"]:
    shared = len(w.planes[0]) if folding is None else folding.whole_steps
    steps, outputs = shared + (0 if folding is None else MULTIPLIERS), experts.stacking.outputs
    bands = ceil_div(outputs, MULTIPLIERS * ROW_TILE)
    workers = min(target.multiprocessors, len(experts.experts) * bands)
    w_buffers = word_tile.buffers(w, STAGES * MULTIPLIERS)

    def grouped_word_matmul(
        x_gmem: Ref, w_gmem: Ref, s_gmem: Ref, e_gmem: TileExperts, busy_gmem: Ref, out_gmem: Ref, *scratch: Ref
    ) -> None:
        x_smem, w_smem, out_smem, ready, free = scratch
        role, me = lax.axis_index("role"), lax.axis_index("sm")

        def each_band(work: Callable[[Any, Any, Any], None]) -> None:
            """Call `work(tile, first output, steps so far)` for this block's share."""

            @pl.loop(0, lax.div(busy_gmem[0] * bands - me + workers - 1, workers))
            def _(turn: Any) -> None:
                index = turn * workers + me
                work(lax.div(index, bands), lax.rem(index, bands) * (MULTIPLIERS * ROW_TILE), turn * steps)

        def stored_row(tile: Any, output: Any) -> Any:
            """The last band may have only one tile of weights, which both then multiply."""
            return e_gmem.row(tile, jnp.minimum(output, outputs - ROW_TILE))

        def copy(tile: Any, first_output: Any, done: Any) -> None:
            w_tiles = [lax.div(stored_row(tile, first_output + i * ROW_TILE), ROW_TILE) for i in range(MULTIPLIERS)]

            @pl.loop(0, steps)
            def _(step: Any) -> None:
                slot = lax.rem(done + step, STAGES)
                plgpu.barrier_wait(free.at[slot])
                places = [locate(folding, each, jnp.minimum(step, shared) if folding else step) for each in w_tiles]
                for i, (stored, w_step, _) in enumerate(places):
                    word_tile.fetch(w_gmem, w_smem, stored, w_step, slot * MULTIPLIERS + i, ready.at[slot])
                x_step = jnp.where(step > shared, places[1][2], places[0][2]) if folding else step
                tokens = x_gmem.at[pl.ds(tile * LARGEST_TILE, LARGEST_TILE), pl.ds(x_step * STEP, STEP)]
                plgpu.copy_gmem_to_smem(tokens, x_smem.at[slot], ready.at[slot])

        def multiply(tile: Any, first_output: Any, done: Any) -> None:
            shrunk_by = word_tile.shrinkage(w, x.dtype)

            def accumulate(total: Ref) -> Float32[Array, "64 128"]:
                def consume(step: Any, is_mine: Any = None) -> None:
                    slot = lax.rem(done + step, STAGES)
                    plgpu.barrier_wait(ready.at[slot])
                    own = word_tile.in_slot(w_gmem, w_smem, slot * MULTIPLIERS + role)
                    values = word_tile.values(own, x.dtype, target, shrunk_by)
                    values = values if is_mine is None else values * is_mine.astype(jnp.float32).astype(x.dtype)
                    plgpu.wgmma(total, values, x_smem.at[slot].T)
                    plgpu.wgmma_wait(0)
                    plgpu.commit_smem()  # orders this slot's loads before the copy that refills it
                    plgpu.barrier_arrive(free.at[slot])

                pl.loop(0, shared)(consume)
                for step in range(shared, steps):
                    consume(step, role == step - shared)
                return total[...]

            total = pl.run_scoped(accumulate, plgpu.ACC((ROW_TILE, LARGEST_TILE), jnp.float32)) * shrunk_by
            mine = first_output + role * ROW_TILE
            if s_gmem is not None:
                scales = s_gmem.at[pl.ds(stored_row(tile, mine), ROW_TILE)]
                total *= mosaic.along_rows(plgpu.load(scales, layout=mosaic.PER_ROW, optimized=False), LARGEST_TILE)
            pl.when(mine < outputs)(lambda: store(total, tile, mine))

        def store(total: Float32[Array, "64 128"], tile: Any, mine: Any) -> None:
            for start in range(0, LARGEST_TILE, STORED_TOKENS):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem.at[role].T[...] = mosaic.transposed(total[:, start : start + STORED_TOKENS].astype(x.dtype))
                plgpu.commit_smem()
                tokens = pl.ds(tile * LARGEST_TILE + start, STORED_TOKENS)
                plgpu.copy_smem_to_gmem(out_smem.at[role], out_gmem.at[tokens, pl.ds(mine, ROW_TILE)])

        @pl.when(role == MULTIPLIERS)
        def _copy() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_band(copy)
            for slot in range(STAGES):  # every arrival must be waited for
                plgpu.barrier_wait(free.at[slot])

        @pl.when(role < MULTIPLIERS)
        def _multiply() -> None:
            plgpu.set_max_registers(232, action="increase")
            for slot in range(STAGES):
                plgpu.barrier_arrive(free.at[slot])
            each_band(multiply)
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        grouped_word_matmul,
        out_type=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        scratch_types=[
            mosaic.swizzled((STAGES, LARGEST_TILE, STEP), x.dtype),
            w_buffers,
            mosaic.swizzled((MULTIPLIERS, STORED_TOKENS, ROW_TILE), x.dtype),
            plgpu.Barrier(num_arrivals=1 + MULTIPLIERS * len(w_buffers), num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=STAGES),
        ],
        grid=(workers,),
        grid_names=("sm",),
        num_threads=MULTIPLIERS + 1,
        thread_name="role",
        # No thread both reads and writes a buffer, and commits order the rest.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(x, w, row_scale, experts, experts.busy_count())
