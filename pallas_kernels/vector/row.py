"""A token's activations, as a recipe that a kernel follows."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays import sum_terms

# A row that is yet to be summed: each term comes from one share of the K before.
Terms = Float[Array, "terms *tokens N"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """The sum of `terms` and any `residual`, gated or normed, and rounded to `dtype`. There may be several tokens.

    Attributes:
        gate: The sum holds gates and then what they multiply, and this is the gates' activation.
        gain: Asks for an RMS norm, which multiplies by this, or with `adds_one` by 1 + this.
    """

    terms: Terms
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    gate: Callable[[Array], Array] | None = dataclasses.field(default=None, metadata={"static": True})
    gain: Float[Array, " K"] | None = None
    eps: float = dataclasses.field(default=0.0, metadata={"static": True})
    adds_one: bool = dataclasses.field(default=False, metadata={"static": True})
    residual: Float32[Array, "*tokens N"] | None = None

    @property
    def width(self) -> int:
        return self.terms.shape[-1] // (1 if self.gate is None else 2)

    def total(self) -> Float32[Array, "*tokens N"]:
        return sum_terms(self.terms) if self.residual is None else sum_terms(self.terms) + self.residual

    def value(self) -> Float[Array, "*tokens K"]:
        """The definition, in XLA."""
        x = self.total()
        if self.gate is not None:
            x = self.gate(x[..., : self.width]) * x[..., self.width :]
        if self.gain is not None:
            gain = self.gain.astype(jnp.float32)
            x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * (1 + gain if self.adds_one else gain)
        return x.astype(self.dtype)
