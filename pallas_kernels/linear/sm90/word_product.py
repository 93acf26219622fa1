"""Hopper kernels over weights in `WordLayout` or `FoldedLayout`, for 16-bit activations.

Few rows: a block is one warpgroup, with 64 weight rows and a share of K. It streams its own tiles and
the matching activations into shared memory, widens each tile in registers and gives it to wgmma as the
wide operand, so that the tokens are the narrow one and a batch of one wastes little. Several blocks
share a multiprocessor and hide each other's waits. From 65 rows on, `band_product` takes over.

Thousands of rows, and the backward pass: each block widens one tile and writes it out, and cuBLAS multiplies.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import pad_to
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.linear.reference import widen_then_dot
from pallas_kernels.linear.sm90 import band_product, word_tile
from pallas_kernels.linear.sm90.deinterleave import store_by_column
from pallas_kernels.linear.sm90.folded_layout import FoldedLayout, Folding
from pallas_kernels.linear.sm90.word_layout import LANE_COLUMNS, LANES, ROW_TILE, STEP, WordLayout, without_row_scale
from pallas_kernels.sm90 import mosaic
from pallas_kernels.sm90.mosaic import Ref
from pallas_kernels.sm90.split_k import Plan, sum_splits
from pallas_kernels.target import Target

MOST_STREAMED_ROWS = 256


def word_matmul(x: Float[Array, "M K"], w: QuantizedArray, out_dtype: DTypeLike, target: Target) -> Float[Array, "M N"]:
    (tiled, folding, row_scale), x = kernel_parts(w), x if w.column_order is None else x[:, w.column_order]
    assert isinstance(tiled.layout, WordLayout)
    steps, rows = extent(tiled, folding)
    if folding is None:
        x = pad_to(x, (steps * STEP,))
    in_bands = folding is None and band_product.suits(len(x), tiled)
    if in_bands or len(x) <= MOST_STREAMED_ROWS:
        x = x if folding is None else folding.spread(x)
        x = _interleaved(x) if tiled.layout.interleaved else x
        plan = band_product.band_plan(len(x), tiled, target) if in_bands else Plan.of(len(x), rows, steps, target)
        padded, is_final = pad_to(x, (plan.padded_tokens, x.shape[1])), plan.splits == 1 and row_scale is None
        if in_bands:
            partial = band_product.band_product(padded, tiled, plan, out_dtype if is_final else jnp.float32, target)
        else:
            partial = streamed_product(padded, tiled, plan, folding)
        y = sum_splits(partial, len(x), w.shape[0])
    else:
        widen = functools.partial(_matrix, folding=folding, dtype=x.dtype)
        y = widen_then_dot(x, tiled, widen, out_dtype if row_scale is None else jnp.float32, target)[:, : w.shape[0]]
    return (y if row_scale is None else y * row_scale).astype(out_dtype)


def transposed_word_matmul(y: Float[Array, "M N"], w: QuantizedArray, target: Target) -> Float[Array, "M K"]:
    """`y @ w`, for the backward pass."""
    (tiled, folding, row_scale), dtype = kernel_parts(w), y.dtype

    def widen(tiled: QuantizedArray) -> Float[Array, "N K"]:
        matrix = _matrix(tiled, folding, dtype)
        # Scaling `y` instead would be less work, but small gradients would vanish in float16.
        return matrix if row_scale is None else (matrix * pad_to(row_scale, (len(matrix),))[:, None]).astype(dtype)

    if folding is None:
        padded = pad_to(y, (tiled.planes[0].shape[1],))
        x = widen_then_dot(padded, tiled, widen, dtype, target, transposed=True)[:, : w.shape[1]]
    else:
        x = widen_then_dot(y, tiled, widen, dtype, target, transposed=True)
    return x if w.column_order is None else x[:, jnp.argsort(w.column_order)]


def _interleaved(x: Float[Array, "M K"]) -> Float[Array, "M K"]:
    """`WordLayout.to_positions` as a gather, which XLA fuses with whatever made `x`. A transpose is its own launch."""
    position = jnp.arange(x.shape[1])
    column = (position & -STEP) + (position & LANES - 1) * LANE_COLUMNS + lax.div(position & STEP - 1, LANES)
    return x.at[:, column].get(mode="promise_in_bounds")


def kernel_parts(w: QuantizedArray) -> tuple[QuantizedArray, Folding | None, Float[Array, " N"] | None]:
    """What the kernels read, how it is folded, and the scale that they leave out if it covers whole rows."""
    tiled, row_scale = without_row_scale(w)
    if isinstance(w.layout, FoldedLayout):
        return w.layout.stack_of(w), w.layout.folding, row_scale
    return dataclasses.replace(tiled, column_order=None), None, row_scale


def extent(w: QuantizedArray, folding: Folding | None) -> tuple[int, int]:
    """The steps of each row, and the rows in whole tiles."""
    steps, rows, _ = w.planes[0].shape
    return (steps, rows) if folding is None else (folding.whole_steps + 1, folding.tiles * ROW_TILE)


def locate(folding: Folding | None, tile: Any, step: Any) -> tuple[Any, Any, Any]:
    """For a step of a tile of rows: the tile and the step that hold its weights, and the step of its activations."""
    if folding is None:
        return tile, step, step
    stacked, x_step = folding.locate(tile, step)
    return stacked, 0, x_step


def _matrix(w: QuantizedArray, folding: Folding | None, dtype: np.dtype) -> Float[Array, "N K"]:
    """What `widened` gives. For a stack, the matrix that was folded, with no padding."""
    if folding is None:
        return widened(w, dtype)
    rows = np.arange(folding.shape[0])
    return folding.unstack(widened(w, dtype)[folding.places(rows)], rows, 1)


@functools.partial(jax.jit, static_argnames=("plan", "folding"))
def streamed_product(
    x: Float[Array, "M K"], w: QuantizedArray, plan: Plan, folding: Folding | None = None
) -> Float32[Array, "splits M N"]:
    steps, rows = extent(w, folding)
    w_buffers = word_tile.buffers(w, plan.stages)

    def word_matmul(x_gmem: Ref, w_gmem: Ref, out_gmem: Ref, x_smem: Ref, w_smem: list[Ref], ready: Ref) -> None:
        tile, part = lax.axis_index("rows"), lax.axis_index("split")
        my_rows, my_tokens = (
            pl.ds(tile * ROW_TILE, ROW_TILE),
            pl.ds(lax.axis_index("tokens") * plan.tokens, plan.tokens),
        )

        def fetch(step: Any, slot: Any) -> None:
            w_tile, w_step, x_step = locate(folding, tile, step)
            word_tile.fetch(w_gmem, w_smem, w_tile, w_step, slot, ready.at[slot])
            plgpu.copy_gmem_to_smem(x_gmem.at[my_tokens, pl.ds(x_step * STEP, STEP)], x_smem.at[slot], ready.at[slot])

        def accumulate(total: Ref) -> Float32[Array, "64 tokens"]:
            def consume(step: Any, slot: Any, _: None) -> None:
                plgpu.wgmma(total, word_tile.values(w_gmem, w_smem, slot, x.dtype), x_smem.at[slot].T)
                plgpu.wgmma_wait(0)

            mosaic.stream(*mosaic.share(steps, part, plan.splits), ready, plan.stages, fetch, consume)
            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((ROW_TILE, plan.tokens), jnp.float32))
        mosaic.store(out_gmem.at[part, my_tokens, my_rows].T, mosaic.transposed(total))

    return plgpu.kernel(
        word_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, len(x), rows), jnp.float32),
        scratch_types=[
            mosaic.swizzled((plan.stages, plan.tokens, STEP), x.dtype),
            w_buffers,
            plgpu.Barrier(num_arrivals=1 + len(w_buffers), num_barriers=plan.stages),
        ],
        grid=(plan.splits, rows // ROW_TILE, plan.token_tiles),
        grid_names=("split", "rows", "tokens"),
        # Threads only read shared memory, and `stream` commits before each refill.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(x, w)


@functools.partial(jax.jit, static_argnames="dtype")
def widened(w: QuantizedArray, dtype: np.dtype) -> Float[Array, "N K"]:
    """The padded matrix."""
    assert isinstance(w.layout, WordLayout)
    steps, rows, _ = w.planes[0].shape
    w_buffers, interleaved = word_tile.buffers(w, 1), w.layout.interleaved

    def widen_words(w_gmem: Ref, out_gmem: Ref, w_smem: list[Ref], out_smem: Ref, ready: Ref) -> None:
        tile, step = lax.axis_index("rows"), lax.axis_index("step")
        word_tile.fetch(w_gmem, w_smem, tile, step, 0, ready)
        plgpu.barrier_wait(ready)
        values = word_tile.values(w_gmem, w_smem, 0, dtype)
        if interleaved:
            store_by_column(out_smem, values)
        else:
            out_smem[...] = values
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[pl.ds(tile * ROW_TILE, ROW_TILE), pl.ds(step * STEP, STEP)])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        widen_words,
        out_type=jax.ShapeDtypeStruct((rows, steps * STEP), dtype),
        scratch_types=[w_buffers, mosaic.swizzled((ROW_TILE, STEP), dtype), plgpu.Barrier(num_arrivals=len(w_buffers))],
        grid=(rows // ROW_TILE, steps),
        grid_names=("rows", "step"),
    )(w)
