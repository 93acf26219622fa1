"""What suits the single-token kernel and the rounding kernel, and the calls to them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP, WordLayout, row_scale, without_row_scale
from pallas_kernels.linear.sm90.byte_layout import ByteLayout
from pallas_kernels.linear.sm90.vector.plan import chunk_for
from pallas_kernels.target import Target

# A block's threads may hold the whole row in their registers.
WIDEST_ROW = 32768
KERNEL_GATES = ("silu", "gelu_tanh")


def works_out(x: Sum) -> bool:
    """Whether these kernels can follow this recipe."""
    return (x.norm is None or x.norm.is_rms) and (x.activation is None or (x.gated and x.activation in KERNEL_GATES))


def suits(w: object, inputs: InputQuantizer | None) -> bool:
    """Whether `vector_matmul` takes this prepared weight, with its input rounded in this way."""
    if not isinstance(w, QuantizedArray) or w.column_order is not None or w.shape[1] % STEP or w.shape[1] > WIDEST_ROW:
        return False
    if isinstance(w.layout, WordLayout):
        return inputs is None
    if not isinstance(w.layout, ByteLayout) or inputs is None or not inputs.scheme.symmetric:
        return False
    if not inputs.scheme.dynamic:
        return True
    is_plain = inputs.scale is None and inputs.max_magnitude is None and not inputs.power_of_two
    # A group's largest magnitude is found within one warp.
    groups = (None, BLOCK) if chunk_for(w.shape[1]) == 4 * BLOCK else (None,)
    return is_plain and inputs.scheme.group_size in groups


def rounds_rows(x: Sum, w: object, inputs: InputQuantizer | None) -> bool:
    """Whether `rows_matmul` takes these."""
    return isinstance(w, QuantizedArray) and isinstance(w.layout, ByteLayout) and suits(w, inputs) and works_out(x)


def rows_matmul(
    rows: Sum, w: QuantizedArray, inputs: InputQuantizer, *, target: Target, out_dtype: DTypeLike
) -> tuple[Float[Array, "M N"], Float32[Array, "M K"]]:
    """`rows.value()`, rounded, times `w`; and `rows.total()`."""
    from pallas_kernels.linear.sm90.byte_product import byte_matmul
    from pallas_kernels.linear.sm90.vector.rounding import round_rows
    from pallas_kernels.linear.sm90.vector.row_work import for_kernel

    rounded, total = round_rows(rows, for_kernel(inputs))
    y = byte_matmul(rounded, inputs.group_size(rows.width), w, out_dtype, target)
    return y, rows.total() if total is None else total


def vector_matmul(
    row: Sum, weights: Sequence[tuple[QuantizedArray, InputQuantizer | None]], target: Target, onto: Terms | None = None
) -> Terms:
    """Terms whose sum is each weight times `row.value()`, one after another, plus that of `onto` if there is one."""
    from pallas_kernels.linear.sm90.vector.product import plan_for, vector_product

    matrices = [_matrix(w, inputs, row.dtype) for w, inputs in weights]
    onto = None if onto is None else pad_to(onto, (matrices[0].rows,))
    terms, start, parts = vector_product(row, matrices, onto, plan_for(row, matrices, target)), 0, []
    if all(w.shape[0] % ROW_TILE == 0 for w, _ in weights):
        return terms
    for (w, _), matrix in zip(weights, matrices, strict=True):
        parts.append(terms[:, start : start + w.shape[0]])
        start += matrix.rows
    return jnp.concatenate(parts, axis=1)


def _matrix(w: QuantizedArray, inputs: InputQuantizer | None, dtype: Any) -> Any:
    from pallas_kernels.linear.sm90.vector.byte_tiles import ByteTiles
    from pallas_kernels.linear.sm90.vector.product import Matrix, Tiles
    from pallas_kernels.linear.sm90.vector.row_work import for_kernel
    from pallas_kernels.linear.sm90.vector.word_tiles import WordTiles

    tiles: Tiles
    if inputs is None:
        streamed, scale = without_row_scale(w)
        tiles = WordTiles.of(streamed, dtype)
    else:
        by_row = row_scale(w)
        tiles = ByteTiles(jnp.asarray(w.planes[0]), w.scale[0] if by_row is None else None, for_kernel(inputs))
        scale = None if by_row is None else jnp.asarray(by_row.values)
    rows = round_up(w.shape[0], ROW_TILE)
    if scale is not None and len(w.scale) == 1 and w.scale[0].values.size == 1:
        return Matrix(tiles, jnp.reshape(w.scale[0].values, 1), rows)  # spreading it would be a launch
    return Matrix(tiles, None if scale is None else pad_to(scale, (rows,)), rows)
