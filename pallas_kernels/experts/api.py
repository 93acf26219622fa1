"""The grouped matmul, and the choice of what runs it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels import backends
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.experts import reference
from pallas_kernels.experts.reference import Stack
from pallas_kernels.experts.stacks import Stacking
from pallas_kernels.matmul import api as matmul
from pallas_kernels.matmul.byte_layout import ByteLayout
from pallas_kernels.matmul.word_layout import ROW_TILE, WordLayout
from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.quantizers import InputQuantizer


def why_no_kernel(w: QuantizedArray, rows_each: int, dtype: DTypeLike, backend: str) -> str | None:
    uneven = f"the kernel takes experts of a multiple of {ROW_TILE} rows, not {rows_each}"
    return matmul.why_no_kernel(w, dtype, backend) or backends.why_not_pallas(
        backend, uneven if rows_each % ROW_TILE else None
    )


def prepare(
    w: QuantizedArray, stacking: Stacking, dtype: DTypeLike, inputs: InputQuantizer | None, backend: str
) -> QuantizedArray:
    """The stack in the layout of whatever will multiply it. `w.canonical()` undoes this."""
    if why_no_kernel(w, stacking.rows, dtype, backend):
        return w.canonical()
    # The byte kernels need experts of whole blocks. Others are widened, and meet inputs that are rounded just the same.
    return matmul.prepare(w, dtype, None if stacking.rows % BLOCK else inputs, backend, may_fold=False)


@functools.partial(jax.jit, static_argnames="stacking")
def grouped_matmul(
    x: Float[Array, "rows K"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
    inputs: InputQuantizer | None = None,
) -> Float[Array, "rows N"]:
    """Each tile of a `Dispatch` times its expert, from a float stack or a prepared one. An idle tile gives anything.

    A stored input scale has an entry for each expert. Gradients pass straight through the rounding of `x`.
    """
    if x.ndim != 2 or x.shape[1] != w.shape[1] or len(x) % len(tile_experts) or w.shape[0] != stacking.total_rows:
        raise ValueError(f"{len(tile_experts)} equal tiles of x {x.shape} cannot meet a stack {w.shape} of {stacking}")
    if isinstance(w, QuantizedArray) and w.column_order is not None:
        raise ValueError("a stack of experts cannot have act-order")
    # Each element of a `vmap` has tiles of its own.
    multiply = jax.custom_vjp(sequential_vmap(lambda x, w, experts, inputs: _product(x, w, experts, inputs, stacking)))
    transposed = sequential_vmap(lambda y, w, experts: reference.transposed_product(y, w, experts, stacking))

    def forward(*primals: Any) -> tuple[Array, Any]:
        x, *rest = custom_vjp_primal_tree_values(primals)
        trains_weights = any(leaf.perturbed for leaf in jax.tree.leaves(primals[1]))
        return multiply(x, *rest), (x if trains_weights else None, *rest)

    def backward(kept: Any, y: Float[Array, "rows N"]) -> tuple[Array, Stack | None, None, None]:
        x, w, experts, inputs = kept
        of_w = None if x is None else reference.weight_gradient(_rounded(x, experts, inputs), y, w, experts, stacking)
        return transposed(y, w, experts), of_w, None, None

    multiply.defvjp(forward, backward, symbolic_zeros=True)
    return multiply(x, w, tile_experts, inputs)


def _product(
    x: Float[Array, "rows K"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    inputs: InputQuantizer | None,
    stacking: Stacking,
) -> Float[Array, "rows N"]:
    if isinstance(w, QuantizedArray) and isinstance(w.layout, ByteLayout):
        from pallas_kernels.experts.hopper_bytes import grouped_byte_matmul

        assert inputs is not None
        rounded = _for_each_row(inputs, tile_experts, len(x)).round(x)
        return grouped_byte_matmul(rounded, inputs.group_size(x.shape[1]), w, tile_experts, stacking, x.dtype)
    rows = _rounded(x, tile_experts, inputs)
    if isinstance(w, QuantizedArray) and isinstance(w.layout, WordLayout):
        from pallas_kernels.experts.hopper_words import grouped_word_matmul

        return grouped_word_matmul(rows.astype(x.dtype), w, tile_experts, stacking)
    return reference.grouped_product(rows, w, tile_experts, stacking, x.dtype)


def _rounded(
    x: Float[Array, "rows K"], tile_experts: Int32[Array, " tiles"], inputs: InputQuantizer | None
) -> Float[Array, "rows K"]:
    if inputs is None:
        return x
    return _for_each_row(inputs, tile_experts, len(x)).round(x).values(inputs.group_size(x.shape[1]))


def _for_each_row(inputs: InputQuantizer, tile_experts: Int32[Array, " tiles"], rows: int) -> InputQuantizer:
    """With each stored number repeated for its expert's rows, in the shape that the rounding broadcasts."""
    shape = (rows, 1, 1, 1) if inputs.scheme.dynamic else (rows, 1)
    experts = jnp.maximum(tile_experts, 0).repeat(rows // len(tile_experts)).reshape(shape)
    return jax.tree.map(lambda numbers: numbers[experts], inputs)
