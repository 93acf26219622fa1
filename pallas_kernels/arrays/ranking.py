"""Each token's experts, as a recipe that the launch which multiplies by them can follow."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

IDLE = -1
# Up to here, comparing every pair of experts is quicker than XLA's top-k, which is a sort.
_MOST_COMPARISONS = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """A token takes the `per_token` experts with the highest keys, of equals the earlier first.

    Attributes:
        first: If this device holds only `held` of the experts, the first of those.
    """

    keys: Float32[Array, "M experts"]
    per_token: int = dataclasses.field(metadata={"static": True})
    held: int = dataclasses.field(metadata={"static": True})
    first: Int32[Array, " 1"] | None = None

    @property
    def choices(self) -> int:
        return self.keys.shape[0] * self.per_token

    def highest(self) -> tuple[Int32[Array, "M k"], Float32[Array, "M k"]]:
        """The experts, and their shares: `exp(key - highest key)`."""
        keys = self.keys
        if keys.size * keys.shape[1] > _MOST_COMPARISONS:
            best, chosen = jax.lax.top_k(keys, self.per_token)
            return chosen, jnp.exp(best - jax.lax.stop_gradient(best[:, :1]))
        index, own, other = jnp.arange(keys.shape[1], dtype=jnp.int32), keys[:, :, None], keys[:, None]
        is_ahead = jnp.where(index < index[:, None], other >= own, other > own)
        # One reduction for both, and so one launch.
        pairs = is_ahead.astype(jnp.int32), jax.lax.stop_gradient(jnp.broadcast_to(other, is_ahead.shape))
        starts = np.int32(0), np.float32(-np.inf)
        ranks, peaks = jax.lax.reduce(pairs, starts, lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])), (2,))
        is_taken = ranks[:, None] == jnp.arange(self.per_token)[:, None]
        shares = jnp.where(is_taken, jnp.exp(keys - peaks)[:, None], 0).sum(-1)
        # Without the barrier, XLA from jax 0.12 makes that sum a launch for each column that is used.
        return jnp.where(is_taken, index, 0).max(-1), jax.lax.optimization_barrier(shares)

    def among_held(self, chosen: Any) -> Any:
        """Their numbers on this device, or `IDLE`."""
        if self.first is None:
            return chosen
        own = chosen - self.first[0]
        return jnp.where((own >= 0) & (own < self.held), own, IDLE)
