"""Whether a matrix suits the single-token kernel, and the call to it."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.matmul.byte_layout import ByteLayout
from pallas_kernels.matmul.word_layout import ROW_TILE, STEP, WordLayout, row_scale
from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.quantizers import InputQuantizer
from pallas_kernels.vector.plan import chunk_for
from pallas_kernels.vector.row import Row, Terms

# A block's threads may hold the whole row in their registers.
WIDEST_ROW = 32768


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


def vector_matmul(row: Row, w: QuantizedArray, inputs: InputQuantizer | None, onto: Terms | None = None) -> Terms:
    """Terms whose sum is `w @ row.value()`, plus that of `onto`."""
    from pallas_kernels.vector.hopper import plan_for, vector_product

    rows = round_up(w.shape[0], ROW_TILE)
    tiles, scale = _tiles(w, inputs, row.dtype)
    scale, onto = (None if each is None else pad_to(each, (rows,)) for each in (scale, onto))
    return vector_product(row, tiles, scale, onto, rows, plan_for(row, tiles, rows))[:, : w.shape[0]]


def _tiles(w: QuantizedArray, inputs: InputQuantizer | None, dtype: Any) -> tuple[Any, Float[Array, " N"] | None]:
    """What the kernel streams, and the scale that multiplies the result if it covers whole rows."""
    from pallas_kernels.vector.hopper_bytes import ByteTiles
    from pallas_kernels.vector.hopper_words import WordTiles

    if inputs is None:
        if w.scale[0].values.ndim > 1:
            return WordTiles(w, dtype), None
        return WordTiles(dataclasses.replace(w, scale=()), dtype), jnp.asarray(w.scale[0].values)
    stored = None if inputs.scale is None else jnp.asarray(inputs.scale, jnp.float32).reshape(1)
    codes, inputs, by_row = jnp.asarray(w.planes[0]), InputQuantizer(inputs.scheme, stored), row_scale(w)
    if by_row is None:
        return ByteTiles(codes, w.scale[0], inputs), None
    return ByteTiles(codes, None, inputs), jnp.asarray(by_row.values)
