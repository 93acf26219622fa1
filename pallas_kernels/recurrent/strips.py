"""The delta rule for a strip of tokens at once, as matrix products.

A token's correction `strength * (v - S @ k)` depends on those before it, through a triangular system. Solving that
needs no state, so all strips do it side by side, and only three products for each wait for the strip before.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from pallas_kernels.recurrent.tokens import Updates

_product = functools.partial(jnp.matmul, precision="highest")


class Strip(NamedTuple):
    """From a matrix S, its tokens' corrections are `u = values - keys @ S.T`."""

    values: Float32[Array, "*batch heads T V"]
    keys: Float32[Array, "*batch heads T K"]
    queries: Float32[Array, "*batch heads T K"]
    scores: Float32[Array, "*batch heads T T"]
    lasting_keys: Float32[Array, "*batch heads T K"]
    decay: Float32[Array, "*batch heads 1 1"]

    @classmethod
    def of(cls, updates: Updates) -> "Strip":
        """One for each row."""
        q, k, v, log_decay, strength = (each.swapaxes(1, 2) for each in updates.ungrouped())
        log_decay, seen = log_decay[..., None], np.tri(q.shape[2], dtype=np.float32)
        before = np.tril(seen, -1)
        # Each span is summed by itself. The difference of two running sums would lose a small decay after a large one.
        between = jnp.exp(_product(seen, log_decay * before)) * seen
        from_start, strength = jnp.exp(_product(seen, log_decay)), strength[..., None]
        solved = _inverse(strength * _product(k, k.mT) * between) * strength.mT
        return cls(
            values=_product(solved, v),
            keys=_product(solved, k * from_start),
            queries=q * from_start,
            scores=_product(q, k.mT) * between,
            lasting_keys=k * between[..., -1, :, None],
            decay=from_start[..., -1:, :],
        )

    def advance(
        self, matrices: Float32[Array, "*batch heads V K"]
    ) -> tuple[Float32[Array, "*batch heads V K"], Float32[Array, "*batch T heads V"]]:
        corrections = self.values - _product(self.keys, matrices.mT)
        out = _product(self.queries, matrices.mT) + _product(self.scores, corrections)
        return self.decay * matrices + _product(corrections.mT, self.lasting_keys), out.swapaxes(-3, -2)


def _inverse(lower: Float32[Array, "*batch T T"]) -> Float32[Array, "*batch T T"]:
    """Of the identity plus what lies below the diagonal, by doubling the size of the diagonal's inverted blocks.

    A series of powers would take as many products, and cancels badly where a key repeats.
    """
    index = np.arange(lower.shape[-1])

    def joining(size: int) -> Float32[Array, "*batch T T"]:
        rows, columns = index[:, None] // size, index // size
        return jnp.where((rows % 2 == 1) & (columns == rows - 1), lower, 0)

    inverse = -joining(1) + np.eye(len(index), dtype=np.float32)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _product(_product(inverse, joining(2**level)), inverse)
    return inverse
