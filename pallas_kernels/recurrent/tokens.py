"""What the delta rule is given, and what it remembers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.basics import sum_terms
from pallas_kernels.arrays.sums import Norm, Sum

Outputs = Float32[Array, "B T heads V"]
Matrices = Float32[Array, "slots heads V K"]
Tails = Float32[Array, "B taps-1 channels"]
NO_SLOT, CARRIED = -1, -2
NORM_EPS = 1e-6


class DeltaState(NamedTuple):
    """In each slot, the last inputs of a sequence's convolution, and each value head's matrix."""

    tails: Float32[Array, "slots taps-1 channels"]
    matrices: Matrices


class Route(NamedTuple):
    """Each strip of a row starts from a slot's matrices, from zeros, or from those `CARRIED` over from the last.

    Attributes:
        targets: The slot, if any, that gets the matrices after each strip.
    """

    sources: Int32[Array, "B strips"]
    targets: Int32[Array, "B strips"]


class Updates(NamedTuple):
    """A token does this to a head's matrix S, and then gives `S @ q`:

        S *= exp(log_decay)
        S += outer(strength * (v - S @ k), k)

    Padding has zeros, and so changes nothing.
    """

    q: Float32[Array, "B T key_heads K"]
    k: Float32[Array, "B T key_heads K"]
    v: Float32[Array, "B T heads V"]
    log_decay: Float32[Array, "B T heads"]
    strength: Float32[Array, "B T heads"]

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.v.shape[2] // self.k.shape[2]

    def ungrouped(self) -> "Updates":
        return self._replace(q=self.q.repeat(self.group, axis=2), k=self.k.repeat(self.group, axis=2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Convolved:
    """`Updates` before their queries and keys are cut out of `qkv` and normed."""

    qkv: Float32[Array, "B T channels"]
    log_decay: Float32[Array, "B T heads"]
    strength: Float32[Array, "B T heads"]
    key_heads: int = dataclasses.field(metadata={"static": True})
    key_size: int = dataclasses.field(metadata={"static": True})

    def updates(self) -> Updates:
        (*tokens, heads), keys = self.strength.shape, 2 * self.key_heads * self.key_size
        both = self.qkv[..., :keys].reshape(*tokens, -1, self.key_size)
        q, k = jnp.split(both * jax.lax.rsqrt(jnp.square(both).sum(-1, keepdims=True) + NORM_EPS), 2, axis=2)
        v = self.qkv[..., keys:].reshape(*tokens, heads, -1)
        return Updates(q * self.key_size**-0.5, k, v, self.log_decay, self.strength)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DeltaTokens:
    """New tokens as their projections leave them, with the layer's weights. Consecutive value heads share a key head.

    Attributes:
        wide: Summed and rounded to `dtype`: all queries, all keys, all values, and then the outputs' gates.
        narrow: Each head's strength, and then each one's step, before their squashing.
        taps: The convolution's weights for each channel. The last is for the token itself.
        gain: Of the RMS norm of each head's output, which has this `eps`.
    """

    wide: Float[Array, "terms B T channels+heads*V"]
    narrow: Float[Array, "narrow_terms B T 2*heads"]
    taps: Float[Array, "channels taps"]
    log_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    gain: Float[Array, " V"]
    eps: float = dataclasses.field(metadata={"static": True})
    key_heads: int = dataclasses.field(metadata={"static": True})
    key_size: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def qkv(self) -> Float[Array, "B T channels"]:
        return Sum(self.wide[..., : len(self.taps)], self.dtype).value()

    def rearranged(self, change: Callable[[Array], Array]) -> "DeltaTokens":
        """With each term, which has the tokens in front, changed alike."""
        return dataclasses.replace(self, wide=jax.vmap(change)(self.wide), narrow=jax.vmap(change)(self.narrow))

    def convolved(self, tails: Tails, positions: Int32[Array, "B T"]) -> tuple[Convolved, Tails]:
        """For rows that follow `tails` and end in any padding. Also gives their new tails."""
        width, kept = positions.shape[1], tails.shape[1]
        inputs = jnp.concatenate([tails.astype(self.dtype), self.qkv], axis=1)
        # What lies before a text's start may be anything, NaN too. Padding sees nothing.
        seen = (jnp.where(positions[..., None] >= kept - i, inputs[:, i : i + width], 0) for i in range(kept + 1))
        mixed = jax.nn.silu(sum(each * tap for each, tap in zip(seen, self.taps.astype(jnp.float32).T, strict=True)))
        strength, step = jnp.split(sum_terms(self.narrow), 2, axis=-1)
        log_decay = -jnp.exp(self.log_rate.astype(jnp.float32)) * jax.nn.softplus(step + self.step_bias)
        log_decay, strength = (
            jnp.where(positions[..., None] >= 0, x, 0) for x in (log_decay, jax.nn.sigmoid(strength))
        )
        last = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(kept)
        tails = jnp.take_along_axis(inputs, last[..., None], axis=1, mode="clip").astype(jnp.float32)
        return Convolved(mixed, log_decay, strength, self.key_heads, self.key_size), tails

    def gated(self, outputs: Outputs) -> Outputs:
        gates = Sum(self.wide[..., len(self.taps) :], self.dtype).value().reshape(outputs.shape)
        return Norm(self.gain, eps=self.eps)(outputs) * jax.nn.silu(gates.astype(jnp.float32))
