"""New tokens' queries, keys and values, as a recipe that the decode kernel follows while its pages are on their way."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import sum_terms
from pallas_kernels.arrays.sums import Norm

Sinks = Float[Array, " heads"] | None


class Rotation(NamedTuple):
    """Of a head's first 2n elements, element i pairs with element i + n. The first n sines are negated."""

    cosines: Float32[Array, "B T 1 rotated"]
    sines: Float32[Array, "B T 1 rotated"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Heads:
    """The sum of `terms`, rounded to `dtype`: `query_heads` queries, then `kv_heads` keys and as many values.

    A latent cache takes no values. With no keys either, the queries attend to those of another layer.

    Attributes:
        sinks: For each query head, one more score in its softmax, which has no value.
        norms: RMS norms of each query and of each key.
        rotation: Turns the queries and keys, after any norm.
    """

    terms: Float[Array, "terms B T all_heads D"]
    query_heads: int = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    rotation: Rotation | None = None
    norms: tuple[Norm, Norm] | None = None
    sinks: Sinks = None

    @property
    def size(self) -> int:
        return self.terms.shape[4]

    def value(
        self,
    ) -> tuple[Float[Array, "B T heads D"], Float[Array, "B T kv_heads D"], Float[Array, "B T kv_heads D"]]:
        """The definition, in XLA. Keys are left for the cache to round."""
        x = self.terms[0] if len(self.terms) == 1 else sum_terms(self.terms)
        q, k, v = jnp.split(x.astype(self.dtype), [self.query_heads, self.query_heads + self.kv_heads], axis=2)
        if self.norms is not None:
            q, k = self.norms[0](q), self.norms[1](k)
        if self.rotation is not None:
            q, k = _rotated(q, self.rotation), _rotated(k, self.rotation)
        return q.astype(self.dtype), k, v


def _rotated(x: Float[Array, "B T heads D"], by: Rotation) -> Float32[Array, "B T heads D"]:
    size = by.cosines.shape[-1]
    if size < x.shape[-1]:
        return jnp.concatenate([_rotated(x[..., :size], by), x[..., size:].astype(jnp.float32)], axis=-1)
    partners = x.reshape(*x.shape[:-1], 2, size // 2)[..., ::-1, :].reshape(x.shape)
    return x * by.cosines + partners * by.sines
