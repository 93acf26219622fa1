"""Kernels over weights in `WordLayout` or `FoldedLayout`, for 16-bit activations.

Few rows: a block is one warpgroup, with 64 weight rows and a share of K. It streams its own tiles and the matching
activations into shared memory, widens each tile in registers and gives it to the tensor cores as the wide operand, so
that the tokens are the narrow one and a batch of one wastes little. Several blocks share a multiprocessor and hide
each other's waits. Matrices of several formats share a launch, in which a block runs the code for its own.

With 8 tokens on an H100, `mma` is no quicker than `wgmma`, nor are half as many splits, and a third stage loses 5%.

Widening: each block works out one tile and writes it out.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.gpu import mma, mosaic, streaming
from pallas_kernels.gpu.eviction import read_once
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.split_k import Plan
from pallas_kernels.linear.sm80 import word_tile
from pallas_kernels.linear.sm80.deinterleave import store_by_column
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout, Folding
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP, WordLayout, without_row_scale
from pallas_kernels.target import Target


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


def block_scratch(w: QuantizedArray, plan: Plan, dtype: np.dtype, target: Target) -> list[Any]:
    w_buffers = word_tile.buffers(w, plan.stages, target.has_tma)
    ready = streaming.barriers(target, 1 + len(w_buffers), plan.stages)
    return [mosaic.swizzled((plan.stages, plan.tokens, STEP), dtype), w_buffers, ready]


def block_product(
    x_gmem: Ref,
    tokens: Any,
    w_gmem: Ref,
    tile: Any,
    steps: tuple[Any, Any],
    scratch: Sequence[Ref],
    folding: Folding | None,
    target: Target,
    meanwhile: Callable[[], None] = lambda: None,
) -> Float32[Array, "64 tokens"]:
    """A `tile` of rows times a slice of `tokens`, over the `steps` that a first one and a count give.

    On Hopper, it calls `meanwhile` while the first tiles travel.
    """
    x_smem, w_smem, ready = scratch
    (stages, width, _), copies = x_smem.shape, 1 + sum(each is not None for each in w_smem)
    shrunk_by = word_tile.shrinkage(w_gmem, x_gmem.dtype)

    def fetch(step: Any, slot: Any) -> None:
        (w_tile, w_step, x_step), barrier = locate(folding, tile, step), streaming.barrier_of(ready, slot)
        with read_once(target.has_tma):
            word_tile.fetch(w_gmem, w_smem, w_tile, w_step, slot, barrier)
        streaming.copy(x_gmem.at[tokens, pl.ds(x_step * STEP, STEP)], x_smem.at[slot], barrier)

    def operands(step: Any, slot: Any) -> tuple[Float[Array, "64 256"], Ref]:
        w = word_tile.in_slot(w_gmem, w_smem, slot, None if target.has_tma else locate(folding, tile, step)[:2])
        return word_tile.values(w, x_gmem.dtype, target, shrunk_by), x_smem.at[slot].T

    def by_wgmma(total: Ref) -> Float32[Array, "64 tokens"]:
        def consume(step: Any, slot: Any, _: None) -> None:
            plgpu.wgmma(total, *operands(step, slot))
            plgpu.wgmma_wait(0)

        streaming.stream(*steps, ready, stages, fetch, consume, meanwhile)
        return total[...]

    def by_mma(step: Any, slot: Any, total: Float32[Array, "64 tokens"]) -> Float32[Array, "64 tokens"]:
        return mma.multiply_onto(total, *operands(step, slot))

    if target.is_hopper:
        return pl.run_scoped(by_wgmma, plgpu.ACC((ROW_TILE, width), jnp.float32)) * shrunk_by
    total = streaming.stream(*steps, ready, stages, fetch, by_mma, lambda: mosaic.zeros((ROW_TILE, width)), copies)
    return total * shrunk_by


def store_factors(factors: Ref, squares: Ref) -> None:
    """For each token, the inverse root of the sum of its `squares`."""
    pieces = (plgpu.load(squares.at[i], layout=mosaic.PER_COLUMN, optimized=False) for i in range(squares.shape[0]))
    mosaic.store(factors, lax.rsqrt(sum(pieces)))


def times_factors(total: Float32[Array, "64 tokens"], factors: Ref) -> Float32[Array, "64 tokens"]:
    return total * mosaic.along_columns(plgpu.load(factors, layout=mosaic.PER_COLUMN, optimized=False), ROW_TILE)


# Threads only read shared memory, and `stream` commits before each refill.
BLOCK_PARAMS = plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0)


@functools.partial(jax.jit, static_argnames=("plan", "folding", "target", "tokens"))
def streamed_product(
    x: Float[Array, "padded K"],
    weights: Sequence[QuantizedArray],
    plan: Plan,
    folding: Folding | None,
    target: Target,
    squares: Float32[Array, "pieces padded"] | None = None,
    tokens: int | None = None,
) -> Float32[Array, "splits tokens N"]:
    """With the weights' whole tiles side by side. Each product is divided by the root of the sum of its `squares`.

    A plan with one tile of tokens can leave out all but the first `tokens`, where a slice would be another launch.
    """
    steps, tokens = extent(weights[0], folding)[0], tokens or len(x)
    starts = [0, *itertools.accumulate(extent(w, folding)[1] // ROW_TILE for w in weights)]

    def word_matmul(x_gmem: Ref, w_gmems: Ref, squares_gmem: Ref, out_gmem: Ref, factors: Ref, result: Ref) -> None:
        tile, part = lax.axis_index("rows"), lax.axis_index("split")
        my_rows, my_steps = pl.ds(tile * ROW_TILE, ROW_TILE), streaming.share(steps, part, plan.splits)
        my_tokens = pl.ds(lax.axis_index("tokens") * plan.tokens, plan.tokens)

        def find_factors() -> None:
            if squares is not None:
                store_factors(factors, squares_gmem.at[:, my_tokens])

        def store_token(token: Any) -> None:
            row = plgpu.load(result.at[token], layout=mosaic.PER_ROW, optimized=False)
            mosaic.store(out_gmem.at[part, token, my_rows], row)

        def multiply(w_gmem: Ref, own: Any, *scratch: Ref) -> None:
            total = block_product(x_gmem, my_tokens, w_gmem, own, my_steps, scratch, folding, target, find_factors)
            total = total if squares is None else times_factors(total, factors)
            mosaic.store(
                (out_gmem.at[part, my_tokens, my_rows] if result is None else result).T, mosaic.transposed(total)
            )

        for w, w_gmem, first, end in zip(weights, w_gmems, starts, starts[1:], strict=False):
            scratch = block_scratch(w, plan, x.dtype, target)
            run = functools.partial(pl.run_scoped, functools.partial(multiply, w_gmem, tile - first), *scratch)
            pl.when(len(weights) == 1 or (tile >= first) & (tile < end))(run)
        if result is not None:
            streaming.commit(target.has_tma)
            pl.loop(0, tokens, unroll=tokens < 8)(store_token)

    return plgpu.kernel(
        word_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, tokens, starts[-1] * ROW_TILE), jnp.float32),
        scratch_types=[
            None if squares is None else plgpu.SMEM((plan.tokens,), jnp.float32),
            None if tokens == len(x) else plgpu.SMEM((plan.tokens, ROW_TILE), jnp.float32),
        ],
        grid=(plan.splits, starts[-1], plan.token_tiles),
        grid_names=("split", "rows", "tokens"),
        compiler_params=BLOCK_PARAMS,
    )(x, list(weights), squares)


@functools.partial(jax.jit, static_argnames=("dtype", "target"))
def widened(w: QuantizedArray, dtype: np.dtype, target: Target) -> Float[Array, "N K"]:
    """The padded matrix."""
    assert isinstance(w.layout, WordLayout)
    steps, rows, _ = w.planes[0].shape
    w_buffers, interleaved = word_tile.buffers(w, 1, target.has_tma), w.layout.interleaved

    def widen_words(w_gmem: Ref, out_gmem: Ref, w_smem: list[Ref], out_smem: Ref, ready: Ref) -> None:
        tile, step = lax.axis_index("rows"), lax.axis_index("step")
        word_tile.fetch(w_gmem, w_smem, tile, step, 0, ready)
        streaming.wait(ready, 0)
        values = word_tile.values(word_tile.in_slot(w_gmem, w_smem, 0, (tile, step)), dtype, target)
        if interleaved:
            store_by_column(out_smem, values)
        else:
            out_smem[...] = values
        streaming.commit(target.has_tma)
        mine = out_gmem.at[pl.ds(tile * ROW_TILE, ROW_TILE), pl.ds(step * STEP, STEP)]
        if target.has_tma:
            plgpu.copy_smem_to_gmem(out_smem, mine)
            plgpu.wait_smem_to_gmem(0)
        else:
            mosaic.store(mine, plgpu.load(out_smem, layout=plgpu.Layout.SMEM_GMEM_COPY(mine.shape, dtype, 128)))

    return plgpu.kernel(
        widen_words,
        out_type=jax.ShapeDtypeStruct((rows, steps * STEP), dtype),
        scratch_types=[w_buffers, mosaic.swizzled((ROW_TILE, STEP), dtype), streaming.barriers(target, len(w_buffers))],
        grid=(rows // ROW_TILE, steps),
        grid_names=("rows", "step"),
    )(w)
