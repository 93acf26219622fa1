"""How a matmul over packed weights behaves under `jax.vmap` and `jax.grad`, whatever runs it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer, RowCut

Matrix = QuantizedArray | Float[Array, "N K"]
Product = Callable[..., Float[Array, "M N"]]


def row_by_row(product: Product) -> Product:
    """`product(rows, *weights)`, where `jax.vmap` makes more rows. A mapped kernel would reread the weights."""
    mapped = custom_vmap(product)

    @mapped.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Array, bool]:
        if any(jax.tree.leaves(batched[1:])):

            def one(index: Array) -> Array:
                return mapped(*jax.tree.map(lambda a, own: a[index] if own else a, list(arguments), list(batched)))

            return jax.lax.map(one, jnp.arange(size)), True
        rows, *weights = arguments
        return mapped(rows.reshape(-1, rows.shape[-1]), *weights).reshape(*rows.shape[:-1], -1), True

    return mapped


def differentiable(product: Product, transposed_product: Product, cut: RowCut | None) -> Product:
    """`product(x, w, inputs)`, whose backward pass is `transposed_product(y, w)` and so keeps only the packed `w`.

    The rounding of `x` passes gradients straight through.
    """
    product, transposed_product = row_by_row(product), row_by_row(transposed_product)
    multiply = jax.custom_vjp(lambda x, w, inputs: product(x, w, inputs))

    def forward(*primals: Any) -> tuple[Array, Any]:
        x, w, inputs = custom_vjp_primal_tree_values(primals)
        trains_weights = any(leaf.perturbed for leaf in jax.tree.leaves(primals[1]))
        # With frozen weights only the dtype of `x` is needed.
        return multiply(x, w, inputs), (x if trains_weights else x[:0], w, inputs)

    def backward(kept: Any, y: Float[Array, "M N"]) -> tuple[Array, Matrix | None, None]:
        x, w, inputs = kept
        for_weights = _weight_gradient(x, w, inputs, cut, y) if len(x) else None
        return transposed_product(y.astype(x.dtype), w), for_weights, None

    multiply.defvjp(forward, backward, symbolic_zeros=True)
    return multiply


def _weight_gradient(
    x: Float[Array, "M K"], w: Matrix, inputs: InputQuantizer | None, cut: RowCut | None, y: Float[Array, "M N"]
) -> Matrix:
    """For a float matrix, or for the scales and offsets of a packed one."""
    rows = x if inputs is None else inputs.rounded_values(x, cut)
    gradient = jnp.einsum("mn,mk->nk", y, rows, precision="highest", preferred_element_type=jnp.float32)
    if isinstance(w, QuantizedArray):
        return jax.vjp(QuantizedArray.dequantize, w)[1](gradient)[0]
    return gradient.astype(w.dtype)
