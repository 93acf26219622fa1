"""Which kernel multiplies tiles of 16-bit activations by a stack in `WordLayout` or `FoldedLayout`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import pad_to
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.stacks import Stacking, TileExperts
from pallas_kernels.experts.sm80.tiling import narrow_plan, padded_tiles, sum_tiles
from pallas_kernels.experts.sm80.word_product import streamed_product
from pallas_kernels.experts.sm90 import word_product as wide
from pallas_kernels.gpu.split_k import most_tokens
from pallas_kernels.linear.sm80.word_layout import STEP, WordLayout
from pallas_kernels.linear.sm80.word_product import extent, kernel_parts
from pallas_kernels.target import Target


def grouped_word_matmul(
    x: Float[Array, "rows K"],
    w: QuantizedArray,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
    target: Target,
) -> Float[Array, "rows N"]:
    (tiled, folding, row_scale), experts = kernel_parts(w), TileExperts(tile_experts, stacking)
    assert isinstance(tiled.layout, WordLayout)
    (steps, _), size = extent(tiled, folding), len(x) // len(tile_experts)
    x = tiled.layout.gathered(pad_to(x, (steps * STEP,)) if folding is None else folding.spread(x))
    row_scale = None if row_scale is None else row_scale.astype(jnp.float32)
    if target.is_hopper and wide.suits(size, tiled):
        return wide.tiled_product(x, tiled, row_scale, experts, folding, target)
    if size > (most := most_tokens(target)):
        size, experts = most, TileExperts(tile_experts.repeat(size // most), stacking)
    plan = narrow_plan(size, len(experts.experts), stacking.outputs, steps, target)
    dtype = x.dtype if plan.splits == 1 and row_scale is None else jnp.float32
    y = sum_tiles(streamed_product(padded_tiles(x, plan), tiled, experts, folding, plan, dtype, target), plan, len(x))
    return (y if row_scale is None else y * experts.for_each_row(row_scale, len(x))).astype(x.dtype)
