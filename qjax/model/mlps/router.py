"""Choosing each token's experts, and weighing them."""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from checkpoints_convert import spec

Choices = tuple[Int32[Array, "M k"], Float32[Array, "M k"]]


def route(scores: Float32[Array, "M experts"], part: spec.Experts, bias: Float[Array, " experts"] | None) -> Choices:
    """The chosen experts, and their weights."""
    if part.groups is None:
        best, chosen = jax.lax.top_k(scores, part.per_token)
        weights = jnp.exp(best - best[:, :1])
        total = _sum(weights) if part.normalizes else jnp.exp(scores - best[:, :1]).sum(-1, keepdims=True)
    else:
        assert bias is not None
        scores = jax.nn.sigmoid(scores)
        chosen = jax.lax.top_k(_within_best_groups(scores + bias, part.groups), part.per_token)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=1)
        total = _sum(weights) + 1e-20 if part.normalizes else jnp.float32(1)
    return chosen, weights / total * part.factor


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
