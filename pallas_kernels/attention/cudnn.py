"""Attention through cuDNN's fused kernels."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels import backends
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.attention.reference import by_chunks, gather_pages, gather_visible, visible_keys
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.kv_pages import KVPages

LARGEST_MASK = 2**26


def obstacle(dtype: DTypeLike, head_size: int, soft_cap: float | None = None) -> str | None:
    if backends.compute_capability() < 8:
        return "cuDNN attention needs an NVIDIA GPU of compute capability 8.0 or later"
    largest = 256 if backends.compute_capability() == 9 else 128
    if head_size % 8 or head_size > largest:
        return f"cuDNN attention takes head sizes that are multiples of 8 up to {largest}, not {head_size}"
    if soft_cap is not None:
        return "cuDNN attention has no soft cap"
    return backends.dtype_obstacle(dtype)


def causal_attention(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    scoring: Scoring,
    key_mask: Bool[Array, "B T"] | None,
) -> Float[Array, "B T heads D"]:
    tokens = q.shape[1]
    padded = round_up(tokens, 16)  # cuDNN refuses some odd lengths, and causality hides the padding
    q, k, v = (pad_to(x, (padded, *x.shape[2:])) for x in (q, k, v))
    mask, window = None, None if scoring.window is None else (scoring.window - 1, 0)
    if key_mask is not None:
        # A padding token sees itself, so that no softmax is empty.
        mask = pad_to(key_mask, (padded,))[:, None, None] | jnp.eye(padded, dtype=bool)
        if window is not None:  # not every release of cuDNN takes a window beside a mask
            mask, window = mask & visible_keys(jnp.arange(padded), padded, scoring.window), None
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scoring.scale, is_causal=True, local_window_size=window, implementation="cudnn"
    )
    return out[:, :tokens]


def chunk_attention(
    q: Float[Array, "B T heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
    positions: Int32[Array, "B T"],
) -> Float[Array, "B T heads D"]:
    k, v, places = gather_visible(pages, page_table, lengths, positions, scoring, q.dtype)

    def attend(q: Float[Array, "B T heads D"], places: Int32[Array, "B T"]) -> Float[Array, "B T heads D"]:
        tokens, padded = q.shape[1], round_up(q.shape[1], 16)
        # A padding token sees the first key, so that no softmax is empty.
        mask = visible_keys(pad_to(jnp.maximum(places, 0), (padded,)), k.shape[1], scoring.window)
        out = jax.nn.dot_product_attention(
            pad_to(q, (padded, *q.shape[2:])), k, v, mask=mask[:, None], scale=scoring.scale, implementation="cudnn"
        )
        return jnp.where(places[..., None, None] >= 0, out[:, :tokens], 0)

    most = max(16, LARGEST_MASK // (len(q) * k.shape[1]))
    return attend(q, places) if q.shape[1] <= most else by_chunks(attend, q, places, most)


def decode_attention(
    q: Float[Array, "B heads D"],
    pages: KVPages,
    page_table: Int32[Array, "B W"],
    lengths: Int32[Array, " B"],
    scoring: Scoring,
) -> Float[Array, "B heads D"]:
    if scoring.window is not None:
        return chunk_attention(q[:, None], pages, page_table, lengths, scoring, lengths[:, None] - 1)[:, 0]
    k, v = gather_pages(pages, page_table, lengths, q.dtype)
    seen = jnp.maximum(lengths, 1)  # an empty sequence sees one row of zeros
    out = jax.nn.dot_product_attention(
        q[:, None], k, v, scale=scoring.scale, key_value_seq_lengths=seen, implementation="cudnn"
    )
    return out[:, 0]
