"""One token's activations, as a recipe that the kernel follows while its first weights are on their way."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

# A row that is yet to be summed: each term comes from one share of the K before.
Terms = Float[Array, "terms N"]


def sum_terms(terms: Terms) -> Float32[Array, " N"]:
    """Written as additions, which XLA folds into whatever comes next."""
    return functools.reduce(operator.add, terms.astype(jnp.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """The sum of `terms`, gated or normed, and rounded to `dtype`.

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

    @property
    def width(self) -> int:
        return self.terms.shape[1] // (1 if self.gate is None else 2)

    def value(self) -> Float[Array, " K"]:
        """The definition, in XLA."""
        x = sum_terms(self.terms)
        if self.gate is not None:
            x = self.gate(x[: self.width]) * x[self.width :]
        if self.gain is not None:
            gain = self.gain.astype(jnp.float32)
            x *= jax.lax.rsqrt(jnp.square(x).mean() + self.eps) * (1 + gain if self.adds_one else gain)
        return x.astype(self.dtype)
