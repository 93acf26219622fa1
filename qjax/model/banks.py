"""Many LoRA adapters of one module, among which each token of a step chooses."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import Sum, Target, matmul


class Room(NamedTuple):
    """Banks have so many `slots`, each for an adapter of up to this `rank`."""

    slots: int
    rank: int


class Bank(nnx.Module):
    """A slot holds a module's adapters as one, padded with zeros, so that q, k and v take two products and not six.

    Attributes:
        factors: This device's `[slots, inner, K]` and `[slots, inner, N]`. The second includes the scales.
        choices: Each token's slot, counted from 1, or 0 for none. There is an array for each count of tokens that may
            reach the module.
    """

    def __init__(self, factors: Any, choices: tuple[Int32[Array, " T"], ...]) -> None:
        self.factors = nnx.data(factors)
        self.choices = nnx.data(choices)

    def __call__(
        self, x: Sum, otherwise: Float32[Array, "*tokens N"] | None, target: Target, out_dtype: DTypeLike
    ) -> Float[Array, "*tokens N"]:
        """What each token's adapter adds to the module's result. One that has none gets `otherwise`, or zeros."""
        (a, b), count = self.factors, math.prod(x.tokens)
        slots = next(each for each in self.choices if len(each) == count)[:, None] - 1
        if count <= max(1, len(a) // 2):
            a, b = (each.at[slots[:, 0]].get(mode="clip") for each in (a, b))
            narrow = jnp.where(slots >= 0, _narrowed(x, a), 0).astype(x.dtype)
            change = (narrow.astype(jnp.float32)[:, :, None] * b).sum(1)
        else:  # Reading every slot once is less than reading one for each token.
            narrow = matmul(x.value().reshape(count, -1), a.reshape(-1, x.width), target=target)
            narrow = jnp.where(slots == jnp.arange(narrow.shape[1]) // a.shape[1], narrow, 0)
            change = matmul(narrow, b.reshape(-1, b.shape[2]).T, target=target, out_dtype=out_dtype)
        if otherwise is not None:
            change = jnp.where(slots >= 0, change, otherwise.reshape(change.shape))
        return change.reshape(*x.tokens, -1)


def _narrowed(x: Sum, a: Float[Array, "T inner K"]) -> Float32[Array, "T inner"]:
    """Each token's value times its own matrix, as one reduction, which XLA joins with all that leads up to it."""
    if x.norm is None or not x.norm.is_rms or x.activation is not None:
        return (x.value().reshape(len(a), 1, -1).astype(jnp.float32) * a).sum(-1)
    # The norm's factor can be applied afterwards, so its sum of squares needs no launch of its own.
    total, zero = jnp.broadcast_to(x.total().reshape(len(a), 1, -1), a.shape), jnp.float32(0)
    terms = total * (x.norm.weight.astype(jnp.float32) + x.norm.adds_one) * a, total * total
    products, squares = jax.lax.reduce(terms, (zero, zero), lambda p, q: (p[0] + q[0], p[1] + q[1]), (2,))
    return products * jax.lax.rsqrt(squares / x.width + x.norm.eps)
