"""The grouped matmul in plain XLA: the definition, and what runs where no kernel does.

A loop takes one tile at a time and cuts its expert out of the stack. No other expert is read, and no two are
widened at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import dot
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.rearrange import take_rows
from pallas_kernels.arrays.stacks import Stacking
from pallas_kernels.experts.dispatch import IDLE
from pallas_kernels.linear import reference
from pallas_kernels.target import Target

Stack = QuantizedArray | Float[Array, "stacked K"]


def grouped_product(
    x: Float[Array, "rows K"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
    dtype: DTypeLike,
    target: Target,
) -> Float[Array, "rows N"]:
    """Where the weights have to be widened, both operands become `dtype`, which is also the result's."""

    def multiply(tile: Float[Array, "size K"], expert: Any) -> Float[Array, "size N"]:
        if isinstance(expert, QuantizedArray):
            return reference.packed_matmul(tile, expert, dtype, dtype, target)
        return reference.float_matmul(tile.astype(dtype), expert, dtype, target)

    return _each_tile(multiply, x, w, tile_experts, stacking, target)


def transposed_product(
    y: Float[Array, "rows N"], w: Stack, tile_experts: Int32[Array, " tiles"], stacking: Stacking, target: Target
) -> Float[Array, "rows K"]:
    """For the backward pass. `w` may be in any layout."""

    def multiply(tile: Float[Array, "size N"], expert: Any) -> Float[Array, "size K"]:
        wide = expert.dequantize(y.dtype) if isinstance(expert, QuantizedArray) else expert.astype(y.dtype)
        return dot(tile, wide.T, y.dtype, target)

    return _each_tile(multiply, y, w, tile_experts, stacking, target)


def weight_gradient(
    x: Float[Array, "rows K"],
    y: Float[Array, "rows N"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
) -> Stack:
    """For float experts, or for the scales and offsets of packed ones."""

    def add(total: Array, tile: tuple[Array, ...]) -> tuple[Array, None]:
        xs, ys, expert = tile
        outer = jnp.einsum("mn,mk->nk", ys, xs, precision="highest", preferred_element_type=jnp.float32)
        return total.at[stacking.rows_of(jnp.maximum(expert, 0))].add(jnp.where(expert == IDLE, 0, outer)), None

    tiles = (*(rows.reshape(len(tile_experts), -1, rows.shape[1]) for rows in (x, y)), tile_experts)
    gradient, _ = lax.scan(add, jnp.zeros(w.shape, jnp.float32), tiles)
    if isinstance(w, QuantizedArray):
        return jax.vjp(QuantizedArray.dequantize, w)[1](gradient)[0]
    return gradient.astype(w.dtype)


def _each_tile(
    multiply: Callable[[Array, Any], Array],
    x: Array,
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
    target: Target,
) -> Array:
    def one(tile: tuple[Array, Array]) -> Array:
        rows, expert = tile

        def product() -> Array:
            wanted = stacking.rows_of(jnp.maximum(expert, 0))
            if isinstance(w, QuantizedArray):
                return multiply(rows, take_rows(w, wanted))
            return multiply(rows, jnp.asarray(w).at[wanted].get(mode="promise_in_bounds"))

        if not target.is_cpu:  # a branch would make the device wait for the host
            return jnp.where(expert == IDLE, 0, product())
        return lax.cond(expert == IDLE, lambda: jnp.zeros_like(jax.eval_shape(product)), product)

    return lax.map(one, (x.reshape(len(tile_experts), -1, x.shape[1]), tile_experts)).reshape(len(x), -1)
