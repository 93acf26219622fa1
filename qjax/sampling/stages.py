"""The arithmetic of choosing tokens. Every setting is an array with an entry for each row, and nothing is sorted."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from pallas_kernels import Target

# Stands in for the token of a row whose logits are not all finite.
NOT_FINITE = -1
# A token's history is these flags, plus `GENERATED` for every time that the completion has it.
IN_PROMPT, ENDS, GENERATED = 1, 2, 4
_MOST_WITHOUT_SORTING = 32


class Penalties(NamedTuple):
    """`holds_ends` keeps the tokens that end a completion from being chosen."""

    repetition: Float32[Array, " B"]
    presence: Float32[Array, " B"]
    frequency: Float32[Array, " B"]
    holds_ends: Bool[Array, " B"]


class Filters(NamedTuple):
    top_k: Int32[Array, " B"]
    top_p: Float32[Array, " B"]
    min_p: Float32[Array, " B"]


def greedy(logits: Float32[Array, "B V"], num_tokens: ArrayLike) -> Int32[Array, " B"]:
    """The likeliest of the first `num_tokens` ids, or NOT_FINITE. One reduction finds either, to spare launches."""

    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
        return jnp.where(wins, one[0], other[0]), jnp.where(wins, one[1], other[1])

    logits = jax.lax.stop_gradient(logits)
    is_finite, ids = jnp.isfinite(logits), jnp.arange(logits.shape[1], dtype=jnp.int32)
    pairs = known_tokens(jnp.where(is_finite, logits, jnp.inf), num_tokens), jnp.where(is_finite, ids, NOT_FINITE)
    return jax.lax.reduce(pairs, (jnp.float32(-jnp.inf), jnp.int32(logits.shape[1])), better, (1,))[1]


def penalize(
    logits: Float32[Array, "B V"], penalties: Penalties, bias: Float32[Array, "B V"], history: Int32[Array, "B V"]
) -> Float32[Array, "B V"]:
    """Adds the bias, then penalizes repetition of the prompt or the completion, then presence and frequency."""
    logits += bias
    repetition, counts = penalties.repetition[:, None], history // GENERATED
    logits = jnp.where(history & ~ENDS == 0, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    logits -= jnp.where(counts > 0, penalties.presence[:, None] + penalties.frequency[:, None] * counts, 0)
    logits = jnp.where(penalties.holds_ends[:, None] & (history & ENDS != 0), -jnp.inf, logits)
    # Extreme settings saturate, so that a mask, which gives -inf, has the last word.
    return jnp.nan_to_num(logits)


def restrict(logits: Float32[Array, "B V"], allowed: UInt32[Array, "B words"]) -> Float32[Array, "B V"]:
    """Gives -inf to token `i` unless bit `i % 32` of word `i // 32` is set."""
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def truncate(
    logits: Float32[Array, "B V"], temperature: Float32[Array, " B"], filters: Filters, target: Target
) -> Float32[Array, "B V"]:
    """Applies top-k, then top-p to what that leaves, then min-p. Dropped tokens get -inf, and ties stay together."""
    ranks = _ordered_bits(logits)
    weights = jnp.exp(_tempered(logits, temperature))

    lowest = _threshold(ranks, jnp.ones_like(ranks, jnp.int32), filters.top_k, target)
    keep = (ranks >= lowest[:, None]) | (filters.top_k <= 0)[:, None]
    kept_weights = jnp.where(keep, weights, 0)
    # The likeliest token weighs 1, so any goal up to that keeps just it. The floor guards against underflow to 0.
    lowest = _threshold(ranks, kept_weights, jnp.maximum(filters.top_p * kept_weights.sum(axis=-1), 0.5), target)
    keep &= (ranks >= lowest[:, None]) | (filters.top_p == 1)[:, None]
    keep &= weights >= filters.min_p[:, None]
    return jnp.where(keep, logits, -jnp.inf)


def draw(
    logits: Float32[Array, "B V"],
    temperature: Float32[Array, " B"],
    keys: UInt32[Array, "B 2"],
    steps: Int32[Array, " B"],
) -> Int32[Array, " B"]:
    """Samples by the Gumbel-max trick, greedily where the temperature is 0. A row's noise depends on no other row."""

    def noise(key: UInt32[Array, "2"], step: Int32[Array, ""]) -> Float32[Array, " V"]:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
        # The default mode cuts off the tail that a large vocabulary's rare tokens need.
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32, mode="high")

    perturbed = _tempered(logits, temperature) + jax.vmap(noise)(keys, steps)
    return jax.lax.argmax(jnp.where(temperature[:, None] > 0, perturbed, logits), 1, jnp.int32)


def top_k(values: Float32[Array, "B V"], k: int, target: Target) -> tuple[Float32[Array, "B k"], Int32[Array, "B k"]]:
    """A GPU's sort would break up its graph. The largest `k` lie in the `k` groups that have the largest maxima."""
    if target.is_cpu or k > _MOST_WITHOUT_SORTING:
        return tuple(jax.lax.top_k(values, k))  # type: ignore[return-value]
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


def known_tokens(logits: Float32[Array, "B V"], num_tokens: ArrayLike) -> Float32[Array, "B V"]:
    return jnp.where(jnp.arange(logits.shape[1]) < num_tokens, logits, -jnp.inf)


def _tempered(logits: Float32[Array, "B V"], temperature: Float32[Array, " B"]) -> Float32[Array, "B V"]:
    """Logits over the temperature, with the largest at 0 so that a tiny temperature cannot overflow."""
    return (logits - logits.max(axis=-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)[:, None]


def _ordered_bits(values: Float32[Array, "B V"]) -> UInt32[Array, "B V"]:
    """Unsigned integers that compare as the floats do."""
    bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(jnp.signbit(values), ~bits, bits | jnp.uint32(2**31))


def _threshold(ranks: UInt32[Array, "B V"], weights: Array, goal: Array, target: Target) -> UInt32[Array, " B"]:
    """The highest rank such that the weights at or above it reach `goal`, or 0 if none does.

    Each pass fixes the next few bits. An accelerator pays for launches and loops, so it gets few passes, unrolled.
    A CPU pays for comparisons and for compiling.
    """
    accelerated = not target.is_cpu
    bits = 4 if accelerated else 1
    digits = jnp.arange(1, 2**bits, dtype=jnp.uint32)

    def refine(threshold: UInt32[Array, " B"], shift: UInt32[Array, ""]) -> tuple[UInt32[Array, " B"], None]:
        candidates = threshold[:, None] | (digits << shift)
        totals = jnp.where(ranks[:, None, :] >= candidates[:, :, None], weights[:, None, :], 0).sum(axis=-1)
        return jnp.where(totals >= goal[:, None], candidates, threshold[:, None]).max(axis=-1), None

    shifts = jnp.array(list(reversed(range(0, 32, bits))), jnp.uint32)
    return jax.lax.scan(refine, jnp.zeros(len(ranks), jnp.uint32), shifts, unroll=accelerated)[0]
