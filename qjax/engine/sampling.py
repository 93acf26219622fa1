"""The arithmetic of choosing tokens. Every setting is an array with an entry for each row, and nothing is sorted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, UInt32

# Stands in for the token of a row whose logits are not all finite.
NOT_FINITE = -1
# In `counts`, a token that is in neither the prompt nor the completion. One that is only in the prompt counts 0.
UNSEEN = -1.0


class Penalties(NamedTuple):
    repetition: Float32[Array, " B"]
    presence: Float32[Array, " B"]
    frequency: Float32[Array, " B"]
    bias: Float32[Array, "B V"]


class Filters(NamedTuple):
    top_k: Int32[Array, " B"]
    top_p: Float32[Array, " B"]
    min_p: Float32[Array, " B"]


class Logprobs(NamedTuple):
    chosen: Float32[Array, "*steps B"]
    top_ids: Int32[Array, "*steps B K"]
    top: Float32[Array, "*steps B K"]


def greedy(logits: Float32[Array, "B V"], num_tokens: int) -> Int32[Array, " B"]:
    """The likeliest of the first `num_tokens` ids, or NOT_FINITE."""
    logits = logits[:, :num_tokens]
    return jnp.where(jnp.isfinite(logits).all(axis=-1), jax.lax.argmax(logits, 1, jnp.int32), NOT_FINITE)


def penalize(
    logits: Float32[Array, "B V"], penalties: Penalties, counts: Float32[Array, "B V"]
) -> Float32[Array, "B V"]:
    """Adds the bias, then penalizes repetition of the prompt or the completion, then presence and frequency."""
    logits += penalties.bias
    repetition = penalties.repetition[:, None]
    logits = jnp.where(counts == UNSEEN, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    logits -= jnp.where(counts > 0, penalties.presence[:, None] + penalties.frequency[:, None] * counts, 0)
    # Extreme settings saturate.
    return jnp.nan_to_num(logits)


def count(counts: Float32[Array, "B V"], tokens: Int32[Array, "*steps B"]) -> Float32[Array, "B V"]:
    entries = jnp.arange(len(counts)), tokens
    return counts.at[entries].max(0).at[entries].add(1)


def restrict(logits: Float32[Array, "B V"], allowed: UInt32[Array, "B words"]) -> Float32[Array, "B V"]:
    """Gives -inf to token `i` unless bit `i % 32` of word `i // 32` is set."""
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def truncate(
    logits: Float32[Array, "B V"], temperature: Float32[Array, " B"], filters: Filters, num_tokens: int
) -> Float32[Array, "B V"]:
    """Applies top-k, then top-p to what that leaves, then min-p. Dropped tokens get -inf, and ties stay together."""
    logits = _known_tokens(logits, num_tokens)
    ranks = _ordered_bits(logits)
    weights = jnp.exp(_tempered(logits, temperature))

    lowest = _threshold(ranks, jnp.ones_like(ranks, jnp.int32), filters.top_k)
    keep = (ranks >= lowest[:, None]) | (filters.top_k == 0)[:, None]
    kept_weights = jnp.where(keep, weights, 0)
    # The likeliest token weighs 1, so any goal up to that keeps just it. The floor guards against underflow to 0.
    lowest = _threshold(ranks, kept_weights, jnp.maximum(filters.top_p * kept_weights.sum(axis=-1), 0.5))
    keep &= (ranks >= lowest[:, None]) | (filters.top_p == 1)[:, None]
    keep &= weights >= filters.min_p[:, None]
    return jnp.where(keep, logits, -jnp.inf)


def draw(
    logits: Float32[Array, "B V"],
    temperature: Float32[Array, " B"],
    keys: UInt32[Array, "B 2"],
    steps: Int32[Array, " B"],
    num_tokens: int,
) -> Int32[Array, " B"]:
    """Samples by the Gumbel-max trick, greedily where the temperature is 0. A row's noise depends on no other row."""

    def noise(key: UInt32[Array, "2"], step: Int32[Array, ""]) -> Float32[Array, " V"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
        # The default mode cuts off the tail that a large vocabulary's rare tokens need.
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32, mode="high")

    logits = _known_tokens(logits, num_tokens)
    perturbed = _tempered(logits, temperature) + jax.vmap(noise)(keys, steps)
    return jax.lax.argmax(jnp.where(temperature[:, None] > 0, perturbed, logits), 1, jnp.int32)


def unless_failed(drawn: Int32[Array, " B"], greedy_tokens: Int32[Array, " B"]) -> Int32[Array, " B"]:
    """Only `greedy` notices logits that are not finite, so its verdict stands."""
    return jnp.where(greedy_tokens == NOT_FINITE, greedy_tokens, drawn)


def logprobs(
    logits: Float32[Array, "B V"],
    tokens: Int32[Array, " B"],
    num_top: int,
    top_k: Callable[[Array, int], tuple[Array, Array]] = jax.lax.top_k,
) -> Logprobs:
    everything = jax.nn.log_softmax(logits)
    top, top_ids = top_k(everything, num_top)
    return Logprobs(everything[jnp.arange(len(tokens)), tokens], top_ids, top)


def _known_tokens(logits: Float32[Array, "B V"], num_tokens: int) -> Float32[Array, "B V"]:
    return jnp.where(jnp.arange(logits.shape[1]) < num_tokens, logits, -jnp.inf)


def _tempered(logits: Float32[Array, "B V"], temperature: Float32[Array, " B"]) -> Float32[Array, "B V"]:
    """Logits over the temperature, with the largest at 0 so that a tiny temperature cannot overflow."""
    return (logits - logits.max(axis=-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)[:, None]


def _ordered_bits(values: Float32[Array, "B V"]) -> UInt32[Array, "B V"]:
    """Unsigned integers that compare as the floats do."""
    bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(jnp.signbit(values), ~bits, bits | jnp.uint32(2**31))


def _threshold(ranks: UInt32[Array, "B V"], weights: Array, goal: Array) -> UInt32[Array, " B"]:
    """The highest rank such that the weights at or above it reach `goal`, or 0 if none does.

    Each pass fixes the next few bits. An accelerator pays for launches and loops, so it gets few passes, unrolled.
    A CPU pays for comparisons and for compiling.
    """
    accelerated = jax.default_backend() != "cpu"
    bits = 4 if accelerated else 1
    digits = jnp.arange(1, 2**bits, dtype=jnp.uint32)

    def refine(threshold: UInt32[Array, " B"], shift: UInt32[Array, ""]) -> tuple[UInt32[Array, " B"], None]:
        candidates = threshold[:, None] | (digits << shift)
        totals = jnp.where(ranks[:, None, :] >= candidates[:, :, None], weights[:, None, :], 0).sum(axis=-1)
        return jnp.where(totals >= goal[:, None], candidates, threshold[:, None]).max(axis=-1), None

    shifts = jnp.array(list(reversed(range(0, 32, bits))), jnp.uint32)
    return jax.lax.scan(refine, jnp.zeros(len(ranks), jnp.uint32), shifts, unroll=accelerated)[0]
