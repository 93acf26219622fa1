"""Attention through cuDNN's fused kernels. The functions are those of `reference`, without sinks."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.attention.places import Texts
from pallas_kernels.attention.reference import by_chunks
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.target import Target, dtype_obstacle

LARGEST_MASK = 2**26


def obstacle(dtype: DTypeLike, head_size: int, soft_cap: float | None, target: Target) -> str | None:
    if target.capability < 8:
        return "cuDNN attention needs an NVIDIA GPU of compute capability 8.0 or later"
    largest = 256 if target.capability == 9 else 128
    if head_size % 8 or head_size > largest:
        return f"cuDNN attention takes head sizes that are multiples of 8 up to {largest}, not {head_size}"
    if soft_cap is not None:
        return "cuDNN attention has no soft cap"
    return dtype_obstacle(dtype)


def attend_texts(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    texts: Texts,
    scoring: Scoring,
) -> Float[Array, "B T heads D"]:
    batch, tokens = q.shape[:2]
    padded = round_up(tokens, 16)  # cuDNN refuses some odd lengths, and causality hides the padding
    q, k, v = (pad_to(x, (padded, *x.shape[2:])) for x in (q, k, v))
    mask, window = None, None if scoring.window is None else (scoring.window - 1, 0)
    if jax.tree.leaves(texts):  # not every release of cuDNN takes a window beside a mask
        seen = texts.visible(jnp.broadcast_to(jnp.arange(tokens), (batch, tokens)), tokens, scoring.window)
        # A padding token sees itself, so that no softmax is empty.
        mask, window = pad_to(seen, (padded, padded))[:, None] | jnp.eye(padded, dtype=bool), None
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scoring.scale, is_causal=True, local_window_size=window, implementation="cudnn"
    )
    return out[:, :tokens]


def attend_cached(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads D"],
    queries: Int32[Array, "B T"],
    scoring: Scoring,
) -> Float[Array, "B T heads D"]:
    def attend(q: Float[Array, "B some heads D"], queries: Int32[Array, "B some"]) -> Float[Array, "B some heads D"]:
        tokens, own = q.shape[1], jnp.maximum(queries, 0)  # padding sees the first key, so that no softmax is empty
        if tokens == 1 and scoring.window is None:
            seen = {"key_value_seq_lengths": jnp.minimum(own[:, 0] + 1, k.shape[1])}
        else:
            q, own = pad_to(q, (round_up(tokens, 16), *q.shape[2:])), pad_to(own, (round_up(tokens, 16),))
            seen = {"mask": Texts().visible(own, k.shape[1], scoring.window)[:, None]}
        out = jax.nn.dot_product_attention(q, k, v, scale=scoring.scale, implementation="cudnn", **seen)  # type: ignore[call-overload]
        return jnp.where(queries[..., None, None] >= 0, out[:, :tokens], 0)

    return by_chunks(attend, q, queries, max(16, LARGEST_MASK // (len(q) * k.shape[1])))
