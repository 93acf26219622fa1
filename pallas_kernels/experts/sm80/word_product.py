"""Small tiles of 16-bit activations times a stack in `WordLayout` or `FoldedLayout`.

A block is one warpgroup, with one tile, 64 rows of its expert and a share of K, which it multiplies as a linear layer's
block does. An idle tile's blocks read and write nothing. A third stage gains nothing.
"""

import functools

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.gpu import mosaic, streaming
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.split_k import Plan
from pallas_kernels.linear.sm80.folded_layout import Folding
from pallas_kernels.linear.sm80.word_layout import ROW_TILE
from pallas_kernels.linear.sm80.word_product import (
    BLOCK_PARAMS,
    block_product,
    block_scratch,
    extent,
)
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames=("folding", "plan", "out_dtype", "target"))
def streamed_product(
    x: Float[Array, "rows K"],
    w: QuantizedArray,
    experts: TileExperts,
    folding: Folding | None,
    plan: Plan,
    out_dtype: DTypeLike,
    target: Target,
) -> Float[Array, "splits rows N"]:
    (steps, _), outputs = extent(w, folding), experts.stacking.outputs

    def grouped_word_matmul(x_gmem: Ref, w_gmem: Ref, e_gmem: TileExperts, out_gmem: Ref, *scratch: Ref) -> None:
        tile, part, first_output = lax.axis_index("tile"), lax.axis_index("split"), lax.axis_index("rows") * ROW_TILE
        my_tokens, w_tile = pl.ds(tile * plan.tokens, plan.tokens), lax.div(e_gmem.row(tile, first_output), ROW_TILE)
        my_steps, own = streaming.share(steps, part, plan.splits), pl.ds(first_output, ROW_TILE)

        @pl.when(e_gmem.is_busy(tile))
        def _() -> None:
            total = block_product(x_gmem, my_tokens, w_gmem, w_tile, my_steps, scratch, folding, target)
            mosaic.store(out_gmem.at[part, my_tokens, own].T, mosaic.transposed(total.astype(out_dtype)))

    return plgpu.kernel(
        grouped_word_matmul,
        out_type=jax.ShapeDtypeStruct((plan.splits, len(x), outputs), out_dtype),
        scratch_types=block_scratch(w, plan, x.dtype, target),
        grid=(plan.splits, outputs // ROW_TILE, plan.token_tiles),
        grid_names=("split", "rows", "tile"),
        compiler_params=BLOCK_PARAMS,
    )(x, w, experts)
