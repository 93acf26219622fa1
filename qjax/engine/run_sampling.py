"""Sampling inside a run of steps: the stages of `sampling` in one program, which skips those that no row needs.

On a GPU the branches are part of a CUDA graph. A loop or a library's sort in any of them could break it up, and the
host would then wait for the device at every step, even a greedy one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, Shaped, UInt32

from qjax.engine import sampling
from qjax.engine.sampling import Filters, Logprobs, Penalties

# Stands in for the tokens of the steps that a run has yet to make.
PENDING = -1


class Draws(NamedTuple):
    """What a run needs to sample by itself. Each flag says whether any row needs that stage.

    Attributes:
        counts: As they were before the run, which only reads them.
    """

    draws: Bool[Array, ""]
    adjusts: Bool[Array, ""]
    truncates: Bool[Array, ""]
    reports: Bool[Array, ""]
    penalties: Penalties
    counts: Float32[Array, "B V"]
    filters: Filters
    temperature: Float32[Array, " B"]
    keys: UInt32[Array, "B 2"]
    steps: Int32[Array, " B"]


def choose(
    logits: Float32[Array, "B V"],
    settings: Draws,
    index: Int32[Array, ""],
    chosen: Int32[Array, "steps B"],
    report: Logprobs,
    num_tokens: int,
) -> tuple[Int32[Array, " B"], Logprobs]:
    """The tokens of step `index`, which follow those `chosen`, and the run's `report` with their entries if wanted."""
    likeliest = sampling.greedy(logits, num_tokens)

    def penalized() -> Float32[Array, "B V"]:
        recent = sum(tokens[:, None] == jnp.arange(logits.shape[1]) for tokens in chosen)
        counts = jnp.where(recent > 0, jnp.maximum(settings.counts, 0) + recent, settings.counts)
        return sampling.penalize(logits, settings.penalties, counts)

    def truncated(scores: Float32[Array, "B V"]) -> Float32[Array, "B V"]:
        return sampling.truncate(scores, settings.temperature, settings.filters, num_tokens)

    def reported(tokens: Int32[Array, " B"]) -> Logprobs:
        entries = sampling.logprobs(logits, tokens, report.top.shape[-1], top_k)
        return Logprobs(*(with_step(old, index, new) for old, new in zip(report, entries, strict=True)))

    def drawn(scores: Float32[Array, "B V"]) -> Int32[Array, " B"]:
        tokens = sampling.draw(scores, settings.temperature, settings.keys, settings.steps, num_tokens)
        return sampling.unless_failed(tokens, likeliest)

    def in_stages() -> tuple[Int32[Array, " B"], Logprobs]:
        scores = jax.lax.cond(settings.adjusts, penalized, lambda: logits)
        tokens = drawn(jax.lax.cond(settings.truncates, truncated, lambda scores: scores, scores))
        return tokens, jax.lax.cond(settings.reports, reported, lambda _: report, tokens)

    # A conditional costs a GPU microseconds, so greedy steps and plain draws pass through only one.
    branch = jnp.where(settings.adjusts | settings.truncates | settings.reports, 2, settings.draws)
    return jax.lax.switch(branch, [lambda: (likeliest, report), lambda: (drawn(logits), report), in_stages])


def with_step(
    steps: Shaped[Array, "steps *entry"], index: Int32[Array, ""], entry: Shaped[Array, "*entry"]
) -> Shaped[Array, "steps *entry"]:
    """XLA would make an update by index a copy on a stream of its own, outside the graph."""
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, steps.shape, 0) == index, entry, steps)


def top_k(values: Float32[Array, "B V"], k: int) -> tuple[Float32[Array, "B k"], Int32[Array, "B k"]]:
    """`jax.lax.top_k` with no sort. The largest `k` lie in the `k` groups that have the largest maxima."""
    rows, size = len(values), math.isqrt(values.shape[1] // k)
    values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % size)), constant_values=-jnp.inf)
    maxima = values.reshape(rows, -1, size).max(axis=-1)
    groups = _first_ids(maxima, jax.lax.broadcasted_iota(jnp.int32, maxima.shape, 1), k)
    ids = (groups[:, :, None] * size + jnp.arange(size, dtype=jnp.int32)).reshape(rows, -1)
    ids = _first_ids(jnp.take_along_axis(values, ids, axis=1), ids, k)
    return jnp.take_along_axis(values, ids, axis=1), ids


def _first_ids(values: Float32[Array, "B N"], ids: Int32[Array, "B N"], k: int) -> Int32[Array, "B k"]:
    """The ids of the `k` largest values, by comparing all pairs. Of equals, the lower id comes first."""
    own, others = values[:, :, None], values[:, None, :]
    places = jnp.where(others == own, ids[:, None, :] < ids[:, :, None], others > own).sum(axis=-1)
    return jnp.where(places[:, None, :] == jnp.arange(k)[:, None], ids[:, None, :], 0).max(axis=-1)
