"""Looking tokens up in a table that may be packed, and cut among devices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels import QuantizedArray, take_rows
from qjax.model.linear import Weight


def look_up(table: Weight, ids: Int32[Array, "B T"], size: int, axis_name: str | None) -> Float32[Array, "B T width"]:
    """Rows of an embedding table of `size` rows, of which each device along `axis_name` holds a run.

    A trace cannot raise, so an id outside the table gives NaN.
    """

    def own_rows(ids: Int32[Array, "B T"], otherwise: float) -> Float32[Array, "B T width"]:
        inside = (ids >= 0) & (ids < table.shape[0])
        flat = jnp.where(inside, ids, 0).reshape(-1)
        rows = take_rows(table, flat).dequantize() if isinstance(table, QuantizedArray) else table[flat]
        return jnp.where(inside[..., None], rows.reshape(*ids.shape, -1).astype(jnp.float32), otherwise)

    if axis_name is None:
        return own_rows(ids, jnp.nan)
    rows = jax.lax.psum(own_rows(ids - jax.lax.axis_index(axis_name) * table.shape[0], 0), axis_name)
    return jnp.where(((ids >= 0) & (ids < size))[..., None], rows, jnp.nan)
