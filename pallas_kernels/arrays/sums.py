"""Activations between two products, as a recipe that the second one's kernel can follow."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, sum_terms

# Each term comes from one share of the K before.
Terms = Float[Array, "terms *tokens N"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm, or layer norm if `centred`, in float32. With `adds_one` it multiplies by 1 + weight."""

    weight: Float[Array, " width"]
    bias: Float[Array, " width"] | None = None
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})
    centred: bool = dataclasses.field(default=False, metadata={"static": True})
    adds_one: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_rms(self) -> bool:
        return not self.centred and self.bias is None

    def __call__(self, x: Float[Array, "*batch width"]) -> Float32[Array, "*batch width"]:
        x, gain = x.astype(jnp.float32), self.weight.astype(jnp.float32)
        if self.centred:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * (1 + gain if self.adds_one else gain)
        return x if self.bias is None else x + self.bias


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sum:
    """The sum of `terms` and any `residual`, then activated or normed, and rounded to `dtype`. `value` defines it.

    Attributes:
        activation: A key of `ACTIVATIONS`.
        gated: The sum holds gates, which alone are activated, and then what they multiply.
        clipping: A limit and a slope, with which a gate is gpt-oss's in place of the `activation`.
    """

    terms: Terms
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    residual: Float32[Array, "*tokens N"] | None = None
    norm: Norm | None = None
    activation: str | None = dataclasses.field(default=None, metadata={"static": True})
    gated: bool = dataclasses.field(default=False, metadata={"static": True})
    clipping: tuple[float, float] | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, x: Float[Array, "*tokens N"], dtype: DTypeLike | None = None) -> "Sum":
        return cls(x[None], np.dtype(dtype or x.dtype))

    @property
    def width(self) -> int:
        return self.terms.shape[-1] // (2 if self.gated else 1)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.terms.shape[1:-1]

    def total(self) -> Float32[Array, "*tokens N"]:
        return sum_terms(self.terms) if self.residual is None else sum_terms(self.terms) + self.residual

    def value(self) -> Float[Array, "*tokens width"]:
        x = self.total()
        if self.activation is not None:
            x = self.gate(x[..., : self.width], x[..., self.width :]) if self.gated else ACTIVATIONS[self.activation](x)
        return (x if self.norm is None else self.norm(x)).astype(self.dtype)

    def gate(self, gates: Float32[Array, "*shape"], ups: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        if self.clipping is None:
            assert self.activation is not None
            return ACTIVATIONS[self.activation](gates) * ups
        limit, slope = self.clipping
        gates = jnp.minimum(gates, limit)
        return (jnp.clip(ups, -limit, limit) + 1) * gates * jax.nn.sigmoid(slope * gates)

    def plus(self, change: Float[Array, "*tokens N"]) -> "Sum":
        return Sum(change[None], self.dtype, self.total())

    def take(self, tokens: Int32[Array, " R"]) -> "Sum":
        """One row of the listed tokens, which are counted through all axes."""

        def taken(x: Float[Array, "lead ... N"]) -> Float[Array, "lead 1 R N"]:
            return x.reshape(len(x), 1, -1, x.shape[-1]).at[:, :, tokens].get(mode="clip")

        residual = None if self.residual is None else taken(self.residual[None])[0]
        return dataclasses.replace(self, terms=taken(self.terms), residual=residual)

    def reshaped(self, tokens: tuple[int, ...]) -> "Sum":
        residual = None if self.residual is None else self.residual.reshape(*tokens, -1)
        return dataclasses.replace(self, terms=self.terms.reshape(len(self.terms), *tokens, -1), residual=residual)

    def normed(self, norm: Norm | None) -> "Sum":
        return dataclasses.replace(self, norm=norm)

    def activated(self, activation: str, *, gated: bool, clipping: tuple[float, float] | None = None) -> "Sum":
        return dataclasses.replace(self, activation=activation, gated=gated, clipping=clipping)

    def without_residual(self) -> "Sum":
        """The same value, from terms alone."""
        return self if self.residual is None else dataclasses.replace(self, terms=self.total()[None], residual=None)

    def typed_like(self, other: "Sum") -> "Sum":
        """The same total in leaves like those of `other`, so that code which takes both is traced once."""
        if other.residual is not None:
            return Sum(jnp.zeros(other.terms.shape, other.terms.dtype), self.dtype, self.total())
        return Sum(pad_to(self.total()[None], other.terms.shape), self.dtype)
