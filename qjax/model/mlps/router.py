"""Choosing each token's experts, and weighing them."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from checkpoints_convert import spec

Scores = Float32[Array, "M experts"]
# Up to here, comparing every pair of experts is quicker than XLA's top-k, which is a sort.
_MOST_COMPARISONS = 2**22


class Choices(NamedTuple):
    """The `total` divides the experts' weighted sum. Dividing the weights would be a launch of its own."""

    experts: Int32[Array, "M k"]
    weights: Float32[Array, "M k"]
    total: Float32[Array, "M 1"]


def route(scores: Scores, part: spec.Experts, bias: Float[Array, " experts"] | None) -> Choices:
    if part.groups is None:
        chosen, weights = _highest(scores, lambda peak: jnp.exp(scores - peak), part.per_token)
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        total = _sum(weights) if part.normalizes else jnp.exp(scores - peak).sum(-1)[:, None]
    else:
        assert bias is not None
        scores = jax.nn.sigmoid(scores)
        chosen, weights = _highest(_within_best_groups(scores + bias, part.groups), lambda _: scores, part.per_token)
        total = _sum(weights) + 1e-20 if part.normalizes else jnp.ones((len(scores), 1), jnp.float32)
    return Choices(chosen, weights, total / part.factor)


def _highest(
    keys: Scores, values: Callable[[Scores], Scores], count: int
) -> tuple[Int32[Array, "M k"], Float32[Array, "M k"]]:
    """The experts with the highest keys, of equals the earlier first, and their `values(highest key)`."""
    if keys.size * keys.shape[1] > _MOST_COMPARISONS:
        best, chosen = jax.lax.top_k(keys, count)
        return chosen, jnp.take_along_axis(values(jax.lax.stop_gradient(best[:, :1])), chosen, axis=1)
    index, own, other = jnp.arange(keys.shape[1], dtype=jnp.int32), keys[:, :, None], keys[:, None]
    is_ahead = jnp.where(index < index[:, None], other >= own, other > own)
    # One reduction for both, and so one launch.
    pairs = is_ahead.astype(jnp.int32), jax.lax.stop_gradient(jnp.broadcast_to(other, is_ahead.shape))
    starts = np.int32(0), np.float32(-np.inf)
    ranks, peaks = jax.lax.reduce(pairs, starts, lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])), (2,))
    is_taken = ranks[:, None] == jnp.arange(count)[:, None]
    return jnp.where(is_taken, index, 0).max(-1), jnp.where(is_taken, values(peaks)[:, None], 0).sum(-1)


def _sum(weights: Float32[Array, "M k"]) -> Float32[Array, "M 1"]:
    """Written as additions, which XLA folds into what comes next, where a reduction would be its own launch."""
    return functools.reduce(operator.add, weights.T)[:, None]


def _within_best_groups(scores: Float32[Array, "M experts"], groups: spec.Groups) -> Float32[Array, "M experts"]:
    if groups.per_token == groups.count:
        return scores
    grouped = scores.reshape(len(scores), groups.count, -1)
    best = jax.lax.top_k(jax.lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(-1), groups.per_token)[1]
    is_kept = (best[..., None] == jnp.arange(groups.count)).any(axis=1)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
