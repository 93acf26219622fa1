"""Attention in plain XLA: the definition, and what every device but Hopper runs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.arrays.basics import ceil_div, pad_to
from pallas_kernels.attention.heads import Sinks
from pallas_kernels.attention.places import Texts
from pallas_kernels.attention.scoring import Scoring

MOST_SCORES_AT_ONCE = 2**26
LOWEST_PEAK = -1e30  # finite, so that a query that has seen no key yet gives no NaN


class Share(NamedTuple):
    """Queries' attention to some of their keys: a weighted sum of values, and the weights' sum over `exp(peak)`."""

    values: Float32[Array, "B T heads D"]
    weight: Float32[Array, "B T heads 1"]
    peak: Float32[Array, "B T heads 1"]

    @classmethod
    def nothing(cls, like: "Share") -> "Share":
        fills = zip(like, (0, 0, LOWEST_PEAK), strict=True)
        return cls(*(jnp.full(each.shape, fill, jnp.float32) for each, fill in fills))

    def joined(self, other: "Share") -> "Share":
        peak = jnp.maximum(self.peak, other.peak)
        own, others = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Share(self.values * own + other.values * others, self.weight * own + other.weight * others, peak)

    def mean(self, sinks: Sinks = None) -> Float32[Array, "B T heads D"]:
        if sinks is not None:
            scores = sinks.astype(jnp.float32)[:, None]
            peak = lax.stop_gradient(jnp.maximum(scores, LOWEST_PEAK))
            return self.joined(Share(jnp.zeros_like(peak), jnp.exp(scores - peak), peak)).mean()
        return self.values / jnp.maximum(self.weight, 0.5)  # the peak weighs 1, so this only lifts an empty share


def attend_share(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads D"],
    queries: Int32[Array, "B T"],
    scoring: Scoring,
    texts: Texts | None = None,
) -> Share:
    """Query (b, t) stands at index `queries[b, t]` of the keys, which may lie before or beyond them."""
    visible: Bool[Array, "B 1 1 T S"] = (texts or Texts()).visible(queries, k.shape[1], scoring.window)[:, None, None]
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bthgd,bshd->bhgts", grouped, k, precision="highest", preferred_element_type=jnp.float32)
    scores *= scoring.scale
    if scoring.soft_cap is not None:
        scores = scoring.soft_cap * jnp.tanh(scores / scoring.soft_cap)
    scores = jnp.where(visible, scores, -jnp.inf)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=LOWEST_PEAK))
    weights = jnp.exp(scores - peak)
    values = jnp.einsum(
        "bhgts,bshd->bhgtd", weights.astype(v.dtype), v, precision="highest", preferred_element_type=jnp.float32
    )
    by_head = (each.transpose(0, 3, 1, 2, 4) for each in (values, weights.sum(-1, keepdims=True), peak))
    return Share(*(each.reshape(*q.shape[:3], -1) for each in by_head))


def attend_cached(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads D"],
    queries: Int32[Array, "B T"],
    scoring: Scoring,
    sinks: Sinks = None,
    texts: Texts | None = None,
) -> Float[Array, "B T heads D"]:
    """A query that sees no key gives zeros."""

    def attend_some(q: Float[Array, "B some heads D"], queries: Int32[Array, "B some"]) -> Array:
        return attend_share(q, k, v, queries, scoring, texts).mean(sinks).astype(q.dtype)

    return by_chunks(attend_some, q, queries, max(1, MOST_SCORES_AT_ONCE // (len(q) * q.shape[2] * k.shape[1])))


def attend_texts(
    q: Float[Array, "B T heads D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    texts: Texts,
    scoring: Scoring,
    sinks: Sinks = None,
) -> Float[Array, "B T heads D"]:
    return attend_cached(q, k, v, jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2]), scoring, sinks, texts)


def by_chunks(
    attend_some: Callable[[Array, Array], Array],
    q: Float[Array, "B T heads D"],
    positions: Int32[Array, "B T"],
    most: int,
) -> Float[Array, "B T heads D"]:
    """`attend_some(q, positions)`, for at most so many queries at a time."""
    batch, tokens, heads, size = q.shape
    if tokens <= most:
        return attend_some(q, positions)
    count = ceil_div(tokens, most)
    chunk = ceil_div(tokens, count)
    queries = pad_to(q, (count * chunk, heads, size)).reshape(batch, count, chunk, heads, size)
    places = pad_to(positions, (count * chunk,)).reshape(batch, count, chunk)
    # A gradient works out each chunk's scores again, or it would hold them all.
    out = lax.map(jax.checkpoint(lambda each: attend_some(*each)), (queries.swapaxes(0, 1), places.swapaxes(0, 1)))
    return out.swapaxes(0, 1).reshape(batch, count * chunk, heads, -1)[:, :tokens]
