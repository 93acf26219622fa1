"""Weighing together the means that attention found for several shares of a sequence's pages.

A block is one warpgroup, with one query head. It loads every share of that head straight into registers, and sums them
across its warps. That is one launch, where XLA's reductions are three. `merge_shares` is its reference.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.sm80 import new_heads
from pallas_kernels.attention.sm80.wide import piece_width, pieces
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, along_columns, along_rows

FEW_SPLITS = 16
SPLIT_MULTIPLE = 8  # the rows of a tile in `new_heads.layout`
_SCRATCH_BYTES = 4 * 256 * 4  # for each warp, the widest piece of a head in float32


def with_sink(peak: Array, total: Array, v_scale: Any, sink: Any, part: Any) -> tuple[Array, Array, Array]:
    """A share's peak, total weight and values' scale, once the first share has also taken in the sink."""
    score = sink.astype(jnp.float32) * math.log2(math.e) + jnp.where(part == 0, 0, -jnp.inf)
    new_peak = jnp.maximum(peak, score)
    decay = jnp.exp2(peak - new_peak)
    return new_peak, total * decay + jnp.exp2(score - new_peak), v_scale * decay


def merge_shares(
    means: Float32[Array, "splits *heads D"], log_weights: Float32[Array, "splits *heads 1"]
) -> Float32[Array, "*heads D"]:
    """A few are written element by element, which XLA makes one launch."""
    if len(means) > FEW_SPLITS:
        return (means * jax.nn.softmax(log_weights * math.log(2), axis=0)).sum(0)
    peak = functools.reduce(jnp.maximum, log_weights)
    weights = [jnp.exp2(each - peak) for each in log_weights]
    return functools.reduce(operator.add, map(operator.mul, means, weights)) / functools.reduce(operator.add, weights)


@functools.partial(jax.jit, static_argnames=("heads", "size", "dtype"))
def merge_decoded(
    means: Float32[Array, "splits B kv_heads G value_size"],
    log_weights: Float32[Array, "splits B kv_heads G"],
    heads: int,
    size: int,
    dtype: jnp.dtype,
) -> Float[Array, "B heads D"]:
    """Also drops the decode kernel's padding. More than `FEW_SPLITS` must be a multiple of `SPLIT_MULTIPLE`."""
    splits, batch, kv_heads, _, value_size = means.shape
    group = heads // kv_heads
    if splits <= FEW_SPLITS:
        merged = merge_shares(means[..., :group, -size:], log_weights[..., :group, None])
        return merged.reshape(batch, heads, size).astype(dtype)

    def merge_splits(means_gmem: Ref, log_weights_gmem: Ref, out_gmem: Ref) -> None:
        (b, h, g), layout = map(lax.axis_index, ("sequence", "head", "query")), new_heads.layout(size)
        for index, piece in enumerate(pieces(means_gmem.at[:, b, h, g, value_size - size :])):
            shares = plgpu.load(piece, layout=layout, optimized=False)
            logs = plgpu.load(log_weights_gmem.at[:, b, h, g], layout=layout.reduce(1), optimized=False)
            logs = along_rows(logs, piece_width(size))
            weights = jnp.exp2(logs - along_columns(logs.max(axis=0), splits))
            out = pieces(out_gmem.at[b, h * group + g])[index]
            mosaic.store(out, ((shares * weights).sum(axis=0) / weights.sum(axis=0)).astype(dtype))

    return plgpu.kernel(
        merge_splits,
        out_type=jax.ShapeDtypeStruct((batch, heads, size), dtype),
        grid=(batch, kv_heads, group),
        grid_names=("sequence", "head", "query"),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=_SCRATCH_BYTES),
    )(means, log_weights)
