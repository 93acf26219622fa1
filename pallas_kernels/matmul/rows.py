"""Many tokens' `Row`s times 8-bit weights: one kernel works them out and rounds them, and another multiplies."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays import mapped_as
from pallas_kernels.matmul.api import matmul
from pallas_kernels.matmul.byte_layout import ByteLayout
from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.quantizers import InputQuantizer
from pallas_kernels.vector.api import suits
from pallas_kernels.vector.row import Row


def rounds_rows(w: object, inputs: InputQuantizer | None) -> bool:
    """Whether `rows_matmul` takes this prepared weight, with its input rounded in this way."""
    return isinstance(w, QuantizedArray) and isinstance(w.layout, ByteLayout) and suits(w, inputs)


def rows_matmul(
    rows: Row, w: Any, inputs: Any, out_dtype: DTypeLike
) -> tuple[Float[Array, "M N"], Float32[Array, "M K"]]:
    """`matmul(rows.value(), w, inputs)`, and `rows.total()`. It has no gradient."""
    return mapped_as(*(functools.partial(each, out_dtype=out_dtype) for each in (_fused, _plain)))(rows, w, inputs)


def _fused(rows: Row, w: QuantizedArray, inputs: InputQuantizer, out_dtype: DTypeLike) -> tuple[Array, Array]:
    from pallas_kernels.matmul.hopper_bytes import byte_matmul
    from pallas_kernels.vector.hopper_rounding import round_rows
    from pallas_kernels.vector.hopper_row import for_kernel

    rounded, total = round_rows(rows, for_kernel(inputs))
    return byte_matmul(rounded, inputs.group_size(rows.width), w, out_dtype), rows.total() if total is None else total


def _plain(rows: Row, w: QuantizedArray, inputs: InputQuantizer, out_dtype: DTypeLike) -> tuple[Array, Array]:
    return matmul(rows.value(), w, inputs, out_dtype=jnp.dtype(out_dtype)), rows.total()
