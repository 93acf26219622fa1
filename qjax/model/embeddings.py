"""Looking tokens up in a table that may be packed, and cut among devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float32, Int32

from checkpoints_convert import ModelConfig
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


def joined_logits(
    own: Float32[Array, "*tokens share"], size: int, axis_name: str | None
) -> Float32[Array, "*tokens V"]:
    """From those that each device has for its run of a head's `size` rows."""
    return own if axis_name is None else jax.lax.all_gather(own, axis_name, axis=own.ndim - 1, tiled=True)[..., :size]


def check_embeds(
    config: ModelConfig, token_ids: ArrayLike | None, inputs_embeds: ArrayLike | None
) -> tuple[ArrayLike, Float32[Array, "B T width"] | None]:
    """With zeros for ids that were not given."""
    if inputs_embeds is None:
        if token_ids is None:
            raise ValueError("Give token_ids or inputs_embeds.")
        return token_ids, None
    embeds, width = jnp.asarray(inputs_embeds), config.head.shape[1]
    tokens = embeds.shape[:2] if token_ids is None else np.shape(token_ids)
    if embeds.ndim != 3 or embeds.shape != (*tokens, width) or not jnp.issubdtype(embeds.dtype, jnp.floating):
        expected = ", ".join(map(str, ("batch", "tokens") if token_ids is None else tokens))
        raise ValueError(
            f"inputs_embeds must be floats of shape [{expected}, {width}]; got {embeds.dtype}{[*embeds.shape]}"
        )
    if token_ids is None and config.layer_input_size:
        raise ValueError("This model looks each token up again for every layer, so give token_ids with inputs_embeds.")
    return np.zeros(tokens, np.int32) if token_ids is None else token_ids, embeds.astype(jnp.float32)
