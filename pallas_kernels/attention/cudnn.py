"""Attention through cuDNN's fused kernels."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels import backends
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.attention.reference import gather_pages
from pallas_kernels.kv_pages import KVPages


def obstacle(dtype: DTypeLike, head_size: int) -> str | None:
    if backends.compute_capability() < 8:
        return "cuDNN attention needs an NVIDIA GPU of compute capability 8.0 or later"
    if head_size % 8 or head_size > 128:
        return f"cuDNN attention takes head sizes that are multiples of 8 up to 128, not {head_size}"
    return backends.dtype_obstacle(dtype)


def causal_attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    scale: float,
    key_mask: Bool[Array, "B T"] | None,
) -> Float[Array, "B T heads D"]:
    tokens = q.shape[1]
    padded = round_up(tokens, 16)  # cuDNN refuses some odd lengths, and causality hides the padding
    q, k, v = (pad_to(x, (padded, *x.shape[2:])) for x in (q, k, v))
    mask = None
    if key_mask is not None:
        # A padding token sees itself, so that no softmax is empty.
        mask = pad_to(key_mask, (padded,))[:, None, None] | jnp.eye(padded, dtype=bool)
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=True, implementation="cudnn")
    return out[:, :tokens]


def decode_attention(
    q: Float[Array, "B heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scale: float,
) -> Float[Array, "B heads D"]:
    k, v = gather_pages(pages, page_table, lengths, q.dtype)
    seen = jnp.maximum(lengths, 1)  # an empty sequence sees one row of zeros
    out = jax.nn.dot_product_attention(
        q[:, None], k, v, scale=scale, key_value_seq_lengths=seen, implementation="cudnn"
    )
    return out[:, 0]
